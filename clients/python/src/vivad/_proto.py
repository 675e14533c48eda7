"""The messages of vivad.proto. The build writes their descriptors and their types beside this file.

Unlike protoc's Python output, this asks for no one version of protobuf, and keeps a pool of its own, so it does not
clash with stubs that the application makes from the same proto.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_set = descriptor_pb2.FileDescriptorSet.FromString(files("vivad").joinpath("_proto.binpb").read_bytes())
_messages = message_factory.GetMessages(_set.file, descriptor_pool.DescriptorPool())
globals().update({name.removeprefix("vivad.v1."): message for name, message in _messages.items()})

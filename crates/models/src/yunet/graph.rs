//! The convolutions of an ONNX file, in the order of its graph. Only the fields that hold them are declared.

use anyhow::{Context, Result, ensure};
use prost::Message;

#[derive(Message)]
struct Model {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    node: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    initializer: Vec<Tensor>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    input: Vec<String>,
    #[prost(string, tag = "4")]
    op_type: String,
}

#[derive(Message)]
struct Tensor {
    #[prost(uint64, repeated, tag = "1")]
    dims: Vec<u64>,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes = "vec", tag = "9")]
    raw_data: Vec<u8>,
}

#[derive(Default)]
pub struct Convolution {
    pub weights: Vec<f32>,
    pub bias: Vec<f32>,
}

pub struct Convolutions {
    nodes: std::vec::IntoIter<Node>,
    tensors: Vec<Tensor>,
}

impl Convolutions {
    pub fn read(file: &[u8]) -> Result<Self> {
        let graph = Model::decode(file).ok().and_then(|model| model.graph).context("it is not a whole ONNX file")?;
        Ok(Self { nodes: graph.node.into_iter(), tensors: graph.initializer })
    }

    /// The next one, whose weights must be `[outputs, inputs, side, side]` in f32.
    pub fn take(&mut self, outputs: u64, inputs: u64, side: u64) -> Result<Convolution> {
        let node = self.nodes.find(|node| node.op_type == "Conv").context("it has too few convolutions")?;
        let values = |input: usize, dims: &[u64]| {
            let tensor = self.tensors.iter().find(|tensor| Some(&tensor.name) == node.input.get(input));
            let tensor = tensor.context("a convolution has no weights")?;
            let is_f32 = tensor.raw_data.len() as u64 == 4 * dims.iter().product::<u64>();
            ensure!(tensor.dims == dims && is_f32, "`{}` is not {dims:?} in f32", tensor.name);
            Ok(tensor.raw_data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect())
        };
        Ok(Convolution { weights: values(1, &[outputs, inputs, side, side])?, bias: values(2, &[outputs])? })
    }
}

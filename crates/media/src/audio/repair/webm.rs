//! WebM. After damage, reading goes on at the next cluster or at the next block that another follows.
//!
//! Blocks are passed on whole, in clusters of unknown size, as a browser writes them. Indexes, tags and blocks
//! that come twice are left out.

use super::{Format, Input, Unread, repeats::Seen};
use crate::audio::{LONGEST_GAP_S, movie::Index};
use bytes::{Buf, BytesMut};

const EBML: u32 = 0x1a45_dfa3;
const SEGMENT: u32 = 0x1853_8067;
const INFO: u32 = 0x1549_a966;
const TRACKS: u32 = 0x1654_ae6b;
const CLUSTER: u32 = 0x1f43_b675;
/// SeekHead, Cues, Tags, Chapters and Attachments.
const UNNEEDED: [u32; 5] = [0x114d_9b74, 0x1c53_bb6b, 0x1254_c367, 0x1043_a770, 0x1941_a469];
const TIMESTAMP: u32 = 0xe7;
const SIMPLE_BLOCK: u32 = 0xa3;
const BLOCK_GROUP: u32 = 0xa0;
const BLOCK: u32 = 0xa1;
const VOID: u32 = 0xec;
/// CRC-32, Position and PrevSize.
const SMALL: [u32; 3] = [0xbf, 0xa7, 0xab];
const TIMESTAMP_SCALE: [u8; 3] = [0x2a, 0xd7, 0xb1];
const UNKNOWN_SIZE: [u8; 8] = [1, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];

/// The size limit for an element, which is enough for a video frame or a header with its codec's setup.
const LARGEST_ELEMENT: u64 = 16 << 20;
/// While resynchronising after damage, a larger block is rejected instead of waited for.
const LARGEST_AUDIO_BLOCK: u64 = 4096;
/// Blocks that follow each other are no further apart than this, in either direction.
const NEIGHBOURS_S: f64 = 0.125;
/// A smaller block is silence, and the same bytes may well come again.
const SMALLEST_SOUND: usize = 16;
/// A recorder's clusters are equally long within this share.
const REGULAR: f64 = 0.15;

pub struct Webm {
    index: Index,
    unread: Unread,
    /// The offset of the current cluster, until its first block has come.
    cluster_offset: Option<u64>,
    has_clusters: bool,
    has_timestamp: bool,
    seconds_a_tick: f64,
    cluster_time: i64,
    /// Whether `cluster_time` still has to be written out for the demuxer.
    is_new_cluster: bool,
    last_block_time: i64,
    /// The seconds from one block to the next, where nothing is missing.
    block_s: f64,
    /// Bytes have been skipped, and no timestamp has shown yet how much audio they held.
    is_damaged: bool,
    seen: Seen,
    is_repeating: bool,
    /// The time of the cluster that holds the last block, and the length of the one before it.
    last_cluster_time: i64,
    usual_cluster_s: Option<f64>,
}

#[derive(Clone, Copy)]
struct Element {
    id: u32,
    /// The offset of the element's body from the start of the buffered input. `size` is the body's length.
    body: usize,
    size: u64,
}

impl Element {
    fn end(self) -> usize {
        self.body + self.size as usize
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// A variable-length integer with its marker bit, and where it ends.
fn vint(input: &mut Input, at: usize) -> Option<(u64, usize)> {
    let end = at + 1 + input.peek(at + 1)?[at].leading_zeros().min(7) as usize;
    Some((big_endian(&input.peek(end)?[at..]), end))
}

fn element(input: &mut Input, at: usize) -> Option<Element> {
    let (id, id_end) = vint(input, at)?;
    let (size, body) = vint(input, id_end)?;
    Some(Element { id: u32::try_from(id).unwrap_or(0), body, size: size & ((1 << (7 * (body - id_end))) - 1) })
}

/// A block's time within its cluster. The outer `None` is the end of the file, and the inner one bytes that are no
/// block.
fn block_time(input: &mut Input, mut block: Element) -> Option<Option<i64>> {
    if block.id == BLOCK_GROUP && block.size <= LARGEST_ELEMENT {
        let inner = element(input, block.body)?;
        block = if inner.id == BLOCK && inner.size < block.size { inner } else { block };
    }
    if !matches!(block.id, SIMPLE_BLOCK | BLOCK) || !(4..=LARGEST_ELEMENT).contains(&block.size) {
        return Some(None);
    }
    let header = &input.peek(block.body + 4)?[block.body..];
    let is_plausible = (0x81..=0x90).contains(&header[0]) && header[3] & 0x70 == 0;
    Some(is_plausible.then(|| i16::from_be_bytes([header[1], header[2]]).into()))
}

impl Webm {
    pub fn new(index: Index, unread: Unread) -> Self {
        Self {
            index,
            unread,
            cluster_offset: None,
            has_clusters: false,
            has_timestamp: false,
            seconds_a_tick: 1e-3,
            cluster_time: 0,
            is_new_cluster: true,
            last_block_time: 0,
            block_s: 0.06,
            is_damaged: false,
            seen: Seen::default(),
            is_repeating: false,
            last_cluster_time: 0,
            usual_cluster_s: None,
        }
    }

    fn read_timestamp_scale(&mut self, info: &[u8]) -> Option<()> {
        let (&size, value) = info[info.windows(3).position(|id| id == TIMESTAMP_SCALE)? + 3..].split_first()?;
        self.seconds_a_tick = big_endian(value.get(..usize::from(size & 0x7f).min(4))?).max(1) as f64 * 1e-9;
        Some(())
    }

    fn pass_block(&mut self, block: &[u8], time_in_cluster: i64, output: &mut BytesMut) {
        let after_last_s = (self.cluster_time + time_in_cluster - self.last_block_time) as f64 * self.seconds_a_tick;
        // A sound that loops can give the same block again too, but then in its proper place.
        let is_out_of_place = block.len() >= SMALLEST_SOUND && !(f64::EPSILON..=NEIGHBOURS_S).contains(&after_last_s);
        self.is_repeating = !self.seen.insert(block) && (self.is_repeating || is_out_of_place);
        let cluster_offset = self.cluster_offset.take();
        if self.is_repeating {
            return;
        }
        if let Some(offset) = cluster_offset {
            self.index.known().clusters.get_or_insert([offset; 2])[1] = offset;
        }
        if self.cluster_time != self.last_cluster_time && !self.is_damaged {
            self.count_missing_clusters();
        }
        if self.is_damaged {
            // Only a cluster's own timestamp ends the damage. Until then, a block may lie in a later cluster than it
            // seems to.
            self.is_damaged = !(self.is_new_cluster && self.has_timestamp);
            if after_last_s < -NEIGHBOURS_S && !self.is_new_cluster {
                // Time went backwards, so the block is in a later cluster, which began no earlier than the last block
                // read.
                self.cluster_time = self.last_block_time;
                self.is_new_cluster = true;
                self.unread.add_seconds(time_in_cluster.max(0) as f64 * self.seconds_a_tick);
            } else if (1.5 * self.block_s..=LONGEST_GAP_S).contains(&after_last_s) {
                self.unread.add_seconds(after_last_s - self.block_s);
            }
        } else if after_last_s > 0.0 && after_last_s <= NEIGHBOURS_S {
            self.block_s = after_last_s;
        }
        if std::mem::take(&mut self.is_new_cluster) {
            output.extend(CLUSTER.to_be_bytes().into_iter().chain(UNKNOWN_SIZE));
            output.extend([TIMESTAMP as u8, 0x88].into_iter().chain(self.cluster_time.max(0).to_be_bytes()));
        }
        output.extend_from_slice(block);
        self.last_block_time = self.cluster_time + time_in_cluster;
        self.last_cluster_time = self.cluster_time;
    }

    /// A muted microphone leaves a gap of any length, anywhere. Lost pieces leave one that follows a cluster of the usual
    /// length, and lasts a whole number of them.
    fn count_missing_clusters(&mut self) {
        let since_last_cluster = |time: i64| (time - self.last_cluster_time) as f64 * self.seconds_a_tick;
        let last_s = since_last_cluster(self.last_block_time) + self.block_s;
        let gap_s = since_last_cluster(self.cluster_time) - last_s;
        let clusters = gap_s / last_s;
        let is_usual = match self.usual_cluster_s.replace(last_s) {
            Some(usual_s) => (last_s / usual_s - 1.0).abs() <= REGULAR,
            None => clusters < 2.5,
        };
        let is_whole = clusters > 0.5 && (clusters - clusters.round()).abs() <= REGULAR;
        if is_usual && is_whole && (NEIGHBOURS_S..=LONGEST_GAP_S).contains(&gap_s) {
            self.unread.add_seconds(gap_s);
        }
    }

    /// Skips to a place from which reading can go on.
    fn resynchronise(&mut self, input: &mut Input) -> Option<()> {
        self.is_damaged = true;
        for skipped in 1.. {
            input.bytes.advance(1);
            match Self::can_resume(input) {
                Some(true) => break,
                None if input.bytes.is_empty() => {
                    self.unread.add_bytes(skipped);
                    return None;
                }
                _ => {}
            }
        }
        Some(())
    }

    fn can_resume(input: &mut Input) -> Option<bool> {
        if ![CLUSTER >> 24, SIMPLE_BLOCK, BLOCK_GROUP].contains(&input.peek(1)?[0].into()) {
            return Some(false);
        }
        let first = element(input, 0)?;
        if first.id == CLUSTER || first.size > LARGEST_AUDIO_BLOCK || block_time(input, first)?.is_none() {
            return Some(first.id == CLUSTER);
        }
        let second = element(input, first.end())?;
        Some(second.id == CLUSTER || block_time(input, second)?.is_some())
    }
}

impl Format for Webm {
    fn next(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()> {
        let next = element(input, 0)?;
        match next.id {
            EBML | INFO | TRACKS if !self.has_clusters && next.size <= LARGEST_ELEMENT => {
                let bytes = input.take(next.end())?;
                if next.id == INFO {
                    self.read_timestamp_scale(&bytes);
                }
                output.extend_from_slice(&bytes);
            }
            SEGMENT if !self.has_clusters => {
                input.take(next.body)?;
                output.extend(SEGMENT.to_be_bytes().into_iter().chain(UNKNOWN_SIZE));
            }
            CLUSTER => {
                self.cluster_offset = Some(input.position());
                input.take(next.body)?;
                self.has_clusters = true;
            }
            TIMESTAMP if self.has_clusters && next.size <= 8 && block_follows(input, next)? => {
                self.cluster_time = big_endian(&input.take(next.end())?[next.body..]).min(1 << 60) as i64;
                self.has_timestamp = true;
                self.is_new_cluster = true;
            }
            // Damaged bytes can look like the elements that have a one-byte id, so a large one is not believed.
            id if UNNEEDED.contains(&id)
                || (id == VOID && (!self.has_clusters || next.size <= 64))
                || (SMALL.contains(&id) && next.size <= 8) =>
            {
                input.skip(next.body as u64 + next.size)?
            }
            _ => match block_time(input, next)?.filter(|_| next.id != BLOCK) {
                Some(time) => {
                    self.has_clusters = true;
                    self.pass_block(&input.take(next.end())?, time, output);
                }
                None => self.resynchronise(input)?,
            },
        }
        Some(())
    }
}

/// Whether a cluster's timestamp is followed by what a cluster holds. A false one would move all later times.
fn block_follows(input: &mut Input, timestamp: Element) -> Option<bool> {
    let next = element(input, timestamp.end())?;
    Some(next.id == CLUSTER || (SMALL.contains(&next.id) && next.size <= 8) || block_time(input, next)?.is_some())
}

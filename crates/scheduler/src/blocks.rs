//! The blocks of the KV cache. Full ones are shared by reference count, and kept after use as a prefix cache.

use crate::LeaseId;
use std::collections::{BTreeMap, HashMap};

pub const BLOCK_TOKENS: usize = 16;

/// A digest of a sequence's adapter and cache salt. Sequences with different ones share no block.
pub type Salt = [u8; 32];

/// Whose blocks these are. A sequence finds its owner's and those of [`EVERYONE`], and no others.
pub type Owner = u64;
pub const EVERYONE: Owner = 0;

/// Identifies all the tokens before a block, as a parent hash would. Serials are never reused, so two prefixes cannot
/// collide.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Prefix {
    Start(Salt),
    After(u64),
}

type Key = (Owner, Prefix, [u32; BLOCK_TOKENS]);

#[derive(Clone, Default)]
struct Block {
    users: usize,
    key: Option<Key>,
    released: u64,
    /// The number of leases on the block's current contents.
    leases: usize,
    /// How often the block has been reallocated, so that a lease can tell whether the contents are still its own.
    reuses: u64,
}

impl Block {
    fn eviction_order(&self) -> (bool, u64) {
        (self.leases > 0, self.released)
    }
}

pub struct Pool {
    blocks: Vec<Block>,
    /// Free blocks with no cached contents. They form a stack, so that the host touches as few pages as it can.
    empty: Vec<u32>,
    /// Cached blocks that nobody holds, in the order of their eviction. An LRU crate has no second tier for leased
    /// blocks.
    idle: BTreeMap<(bool, u64), u32>,
    /// Each lease's blocks, with each block's `reuses` at the time when it was leased.
    leases: HashMap<LeaseId, Vec<(u32, u64)>>,
    cached: HashMap<Key, (u32, Prefix)>,
    clock: u64,
    /// How many blocks have been evicted in spite of a lease.
    pub lost_leased_blocks: u64,
}

/// A prefix cache hit: the cached blocks that match the start of a sequence's tokens.
pub struct Hit {
    pub blocks: Vec<u32>,
    pub prefix: Prefix,
}

impl Pool {
    pub fn new(count: usize) -> Self {
        let blocks = vec![Block::default(); count];
        let empty = (0..count as u32).rev().collect();
        Self {
            blocks,
            empty,
            idle: BTreeMap::new(),
            leases: HashMap::new(),
            cached: HashMap::new(),
            clock: 0,
            lost_leased_blocks: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.blocks.len()
    }

    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    fn lookup(&self, owner: Owner, prefix: Prefix, tokens: [u32; BLOCK_TOKENS]) -> Option<(u32, Prefix)> {
        let of = |owner| self.cached.get(&(owner, prefix, tokens)).copied();
        of(EVERYONE).or_else(|| of(owner))
    }

    pub fn find(&self, salt: Salt, owner: Owner, tokens: &[u32]) -> Hit {
        let mut hit = Hit { blocks: Vec::new(), prefix: Prefix::Start(salt) };
        for tokens in tokens.as_chunks().0 {
            let Some((block, prefix)) = self.lookup(owner, hit.prefix, *tokens) else { break };
            hit.blocks.push(block);
            hit.prefix = prefix;
        }
        hit
    }

    /// Whether a table of `count` blocks that starts with the hit's could be allocated, if the `released` block tables
    /// were freed first.
    pub fn has_room<'a>(&self, hit: &Hit, count: usize, released: impl Iterator<Item = &'a [u32]>) -> bool {
        let mut releases: HashMap<u32, usize> = HashMap::new();
        released.flatten().for_each(|&block| *releases.entry(block).or_default() += 1);
        let is_held = |block: &u32| self.blocks[*block as usize].users > releases.get(block).copied().unwrap_or(0);
        let freed = releases.keys().filter(|block| !is_held(block)).count();
        let shared = hit.blocks.iter().filter(|block| is_held(block)).count();
        count - shared <= self.available() + freed
    }

    /// Takes a reference to each of the hit's blocks, and returns them as the start of a block table.
    pub fn share(&mut self, hit: &Hit) -> Vec<u32> {
        for &id in &hit.blocks {
            let block = &mut self.blocks[id as usize];
            self.idle.remove(&block.eviction_order());
            block.users += 1;
        }
        hit.blocks.clone()
    }

    /// Adds `count` blocks to the table, or none if there are too few. The least recently used are evicted for it.
    pub fn grow(&mut self, count: usize, table: &mut Vec<u32>) -> bool {
        if count > self.available() {
            return false;
        }
        for id in (0..count).filter_map(|_| self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1))) {
            let block = &mut self.blocks[id as usize];
            if let Some(key) = block.key.take() {
                self.cached.remove(&key);
            }
            self.lost_leased_blocks += u64::from(block.leases > 0);
            *block = Block { users: 1, reuses: block.reuses + 1, ..Block::default() };
            table.push(id);
        }
        true
    }

    /// Adds a full block to the prefix cache, unless an equal one is there. Returns the prefix that ends with `tokens`.
    pub fn publish(&mut self, block: u32, owner: Owner, prefix: Prefix, tokens: [u32; BLOCK_TOKENS]) -> Prefix {
        if let Some((_, longer)) = self.lookup(owner, prefix, tokens) {
            return longer;
        }
        self.clock += 1;
        self.blocks[block as usize].key = Some((owner, prefix, tokens));
        self.cached.insert((owner, prefix, tokens), (block, Prefix::After(self.clock)));
        Prefix::After(self.clock)
    }

    /// Empties the pool. No sequence may hold a block.
    pub fn clear(&mut self) {
        *self = Self { lost_leased_blocks: self.lost_leased_blocks + self.size() as u64, ..Self::new(self.size()) };
    }

    pub fn open_lease(&mut self, lease: LeaseId) {
        self.leases.entry(lease).or_default();
    }

    /// Moves an open lease to these blocks.
    pub fn move_lease(&mut self, lease: LeaseId, blocks: &[u32]) {
        if self.leases.contains_key(&lease) {
            self.end_lease(lease);
            blocks.iter().for_each(|&id| self.count_leases(id, 1));
            self.leases.insert(lease, blocks.iter().map(|&id| (id, self.blocks[id as usize].reuses)).collect());
        }
    }

    pub fn end_lease(&mut self, lease: LeaseId) {
        for (id, reuses) in self.leases.remove(&lease).unwrap_or_default() {
            if self.blocks[id as usize].reuses == reuses {
                self.count_leases(id, -1);
            }
        }
    }

    fn count_leases(&mut self, id: u32, change: isize) {
        let block = &mut self.blocks[id as usize];
        let idle = self.idle.remove(&block.eviction_order());
        block.leases = block.leases.saturating_add_signed(change);
        self.idle.extend(idle.map(|id| (block.eviction_order(), id)));
    }

    /// Drops a reference to each block, the last one first, so that a cached prefix is evicted from its end.
    pub fn release(&mut self, blocks: &[u32]) {
        for &id in blocks.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.users -= 1;
            self.clock += 1;
            match (block.users, block.key) {
                (0, None) => self.empty.push(id),
                (0, Some(_)) => {
                    block.released = self.clock;
                    self.idle.insert(block.eviction_order(), id);
                }
                _ => {}
            }
        }
    }
}

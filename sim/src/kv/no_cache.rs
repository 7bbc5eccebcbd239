//! The KV cache of an engine that has none.

use super::interface::{KvAllocator, KvCache, NoRoom};
use crate::sequence::Due;
use crate::{Path, Sequence, Slot};

/// For an engine that keeps nothing between steps. Every request fits, and none has a hit.
#[derive(Debug, Clone, Copy, Default)]
pub struct NoCache;

impl KvCache for NoCache {
    fn free_pages(&self) -> u32 {
        0
    }

    fn total_pages(&self) -> u32 {
        0
    }

    fn pages_for(&self, _: u32) -> u32 {
        0
    }

    fn output_room(&self, _: u32) -> Option<u32> {
        Some(u32::MAX)
    }

    fn lookup(&mut self, _: &Sequence) -> u32 {
        0
    }
}

impl KvAllocator for NoCache {
    fn add(&mut self, _: Slot, _: &Path) {}

    fn admit(&mut self, _: &Sequence, _: u32, _: u32) -> Result<Due, NoRoom> {
        Ok(Due::NEVER)
    }

    fn grow(&mut self, _: &Sequence, _: u32) -> Result<Due, NoRoom> {
        Ok(Due::NEVER)
    }

    fn release(&mut self, _: &Sequence) {}
}

//! From hash ids to text: a radix tree over the ids of the prompts so far.
//!
//! An id is only ever looked up after the ids before it, so it does not matter whether a trace
//! hashes whole prefixes or each block on its own.

use dryserve_sim::{Corpus, Text};
use rustc_hash::FxHashMap;

/// A place in the tree: after the first `blocks` ids of a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct TreePlace {
    run: u32,
    blocks: u32,
}

/// Ids that first appeared together, at the end of one prompt.
struct IdRun {
    first_id: u64,
    parent: TreePlace,
    blocks: u32,
    /// Where its ids start in [`PrefixTree::listed`], or [`IdRun::COUNTED`].
    listed_at: u32,
    prompt: Text,
}

impl IdRun {
    /// Its ids count up by one, so they need no list.
    const COUNTED: u32 = u32::MAX;
}

/// How far a prompt's ids are known.
pub(super) struct KnownPrefix {
    /// The text that those ids stand for.
    pub(super) text: Text,
    place: TreePlace,
    blocks: usize,
}

#[derive(Default)]
pub(super) struct PrefixTree {
    runs: Vec<IdRun>,
    listed: Vec<u64>,
    /// The runs whose first id was the highest so far. Most traces number blocks as they appear,
    /// and then nothing is hashed.
    ascending: Vec<u32>,
    others: FxHashMap<(TreePlace, u64), u32>,
}

impl PrefixTree {
    /// The longest known start of a prompt of `tokens` tokens, with an id for each `block_tokens`.
    #[inline]
    pub(super) fn find(
        &self,
        corpus: &Corpus,
        scope: u32,
        ids: &[u64],
        block_tokens: u32,
        tokens: u32,
    ) -> KnownPrefix {
        // Each scope has a root of its own, in a run that does not exist.
        let mut place = TreePlace {
            run: u32::MAX,
            blocks: scope,
        };
        let mut blocks = 0;
        while let Some(run) = ids.get(blocks).and_then(|&id| self.child(place, id)) {
            place = TreePlace {
                run,
                blocks: self.shared(&self.runs[run as usize], &ids[blocks..]),
            };
            blocks += place.blocks as usize;
        }
        let known = tokens.min(blocks as u32 * block_tokens);
        let text = match self.runs.get(place.run as usize) {
            None => Text::EMPTY,
            // The block was partial when it first appeared, and this prompt has more of it.
            Some(run) if run.prompt.tokens() < known => Text::new(run.prompt.segment(), known),
            Some(run) => corpus.prefix(run.prompt, known),
        };
        KnownPrefix {
            text,
            place,
            blocks,
        }
    }

    /// Records that the rest of `ids`, after what was `found`, stands for the rest of `prompt`.
    #[inline]
    pub(super) fn insert(&mut self, found: &KnownPrefix, ids: &[u64], prompt: Text) {
        let new = &ids[found.blocks..];
        let Some(&first_id) = new.first() else { return };
        let mut listed_at = IdRun::COUNTED;
        if new
            .windows(2)
            .any(|pair| pair[1] != pair[0].wrapping_add(1))
        {
            listed_at = self.listed.len() as u32;
            self.listed.extend_from_slice(new);
        }
        let index = self.runs.len() as u32;
        if self.is_above_all(first_id) {
            self.ascending.push(index);
        } else {
            self.others.insert((found.place, first_id), index);
        }
        let blocks = new.len() as u32;
        self.runs.push(IdRun {
            first_id,
            parent: found.place,
            blocks,
            listed_at,
            prompt,
        });
    }

    #[inline]
    fn is_above_all(&self, id: u64) -> bool {
        self.ascending
            .last()
            .is_none_or(|&run| self.runs[run as usize].first_id < id)
    }

    /// The run that starts with `id` at `place`.
    #[inline]
    fn child(&self, place: TreePlace, id: u64) -> Option<u32> {
        if self.is_above_all(id) {
            return None;
        }
        let found = self
            .ascending
            .binary_search_by_key(&id, |&run| self.runs[run as usize].first_id);
        if let Ok(index) = found {
            let run = self.ascending[index];
            if self.runs[run as usize].parent == place {
                return Some(run);
            }
        }
        self.others.get(&(place, id)).copied()
    }

    /// How many of `ids` are the first of `run`.
    fn shared(&self, run: &IdRun, ids: &[u64]) -> u32 {
        let id_at = |index: usize| match run.listed_at {
            IdRun::COUNTED => run.first_id.wrapping_add(index as u64),
            start => self.listed[start as usize + index],
        };
        let ids = ids.iter().take(run.blocks as usize).enumerate();
        ids.take_while(|&(index, &id)| id == id_at(index)).count() as u32
    }
}

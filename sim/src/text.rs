//! What prompts say, without tokens.
//!
//! All the text of a workload forms one tree of *segments*. A segment is a run of tokens that
//! continues some prefix of its parent, and differs from everything else from its first token on.
//! So a trace's hash ids, a shared system prompt and a chat that quotes its earlier outputs are one
//! mechanism, and two texts are compared in time proportional to their segments.

use std::ops::Range;

/// A segment of a [`Corpus`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId(u32);

impl SegmentId {
    /// The parent of every segment that starts a text. It has no tokens.
    pub const ROOT: Self = Self(0);

    /// Its number in its corpus.
    pub fn number(self) -> u32 {
        self.0
    }
}

/// A sequence of tokens: a path from the root of a [`Corpus`], cut at a length.
///
/// Two texts of one corpus are equal exactly when they hold the same tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Text {
    /// The segment of the last token.
    segment: SegmentId,
    tokens: u32,
}

impl Text {
    /// The text with no tokens.
    pub const EMPTY: Self = Self {
        segment: SegmentId::ROOT,
        tokens: 0,
    };

    /// Its length, counted from the root.
    pub fn tokens(self) -> u32 {
        self.tokens
    }

    /// The segment of its last token.
    pub fn segment(self) -> SegmentId {
        self.segment
    }

    /// The first `tokens` of the path that ends in `segment`, which must hold the last of them.
    ///
    /// With another length than that of a known text, this reads more or less of its last segment.
    pub fn new(segment: SegmentId, tokens: u32) -> Self {
        Self { segment, tokens }
    }
}

/// The tree of all text in a workload.
///
/// ```
/// use dryserve_sim::{Corpus, Text};
///
/// let mut corpus = Corpus::default();
/// let system = corpus.append(Text::EMPTY, 100);
/// let first = corpus.append(system, 20);
/// let second = corpus.append(corpus.prefix(first, 110), 5);
/// assert_eq!(corpus.common_prefix(first, second), 110);
/// ```
#[derive(Debug, Clone)]
pub struct Corpus {
    /// The text that each segment continues.
    parents: Vec<Text>,
}

impl Default for Corpus {
    fn default() -> Self {
        Self {
            parents: vec![Text::EMPTY],
        }
    }
}

impl Corpus {
    /// `text` followed by `tokens` tokens that occur nowhere else.
    pub fn append(&mut self, text: Text, tokens: u32) -> Text {
        if tokens == 0 {
            return text;
        }
        let segment = SegmentId(self.parents.len() as u32);
        self.parents.push(text);

        Text {
            segment,
            tokens: text.tokens.saturating_add(tokens),
        }
    }

    /// The text that `segment` continues. Its length is where the segment starts.
    pub fn parent(&self, segment: SegmentId) -> Text {
        self.parents[segment.0 as usize]
    }

    /// The first `tokens` tokens of `text`, or all of it if it is shorter.
    pub fn prefix(&self, text: Text, tokens: u32) -> Text {
        for part in self.ancestors(text) {
            let segment_start = self.parent(part.segment).tokens;
            if segment_start < tokens {
                return Text::new(part.segment, part.tokens.min(tokens));
            }
        }
        Text::EMPTY
    }

    /// How many leading tokens two texts share.
    pub fn common_prefix(&self, mut a: Text, mut b: Text) -> u32 {
        // A parent is always older than its children, so the younger segment is the one to leave.
        while a.segment != b.segment {
            if a.segment > b.segment {
                a = self.parent(a.segment);
            } else {
                b = self.parent(b.segment);
            }
        }
        a.tokens.min(b.tokens)
    }

    /// `text`, then each prefix of it that ends where one of its segments does, longest first.
    pub fn ancestors(&self, text: Text) -> impl Iterator<Item = Text> + '_ {
        std::iter::successors(Some(text), |part| Some(self.parent(part.segment)))
            .take_while(|part| part.segment != SegmentId::ROOT)
    }

    /// Adds a copy of `other` that shares nothing with what is here, and returns the function that
    /// translates its segments.
    pub fn graft(&mut self, other: &Self) -> impl Fn(SegmentId) -> SegmentId + use<> {
        let offset = self.parents.len() as u32 - 1;
        let moved = move |id: SegmentId| {
            if id == SegmentId::ROOT {
                id
            } else {
                SegmentId(id.0 + offset)
            }
        };
        for text in &other.parents[1..] {
            self.parents
                .push(Text::new(moved(text.segment), text.tokens));
        }
        moved
    }
}

/// Which segments are in the text of several requests.
#[derive(Debug)]
pub(crate) struct Sharing {
    /// By segment: how many requests have it, counted up to 2.
    readers: Vec<u8>,
}

impl Sharing {
    /// Counts the requests whose outputs are these segments.
    pub(crate) fn new(corpus: &Corpus, outputs: impl Iterator<Item = SegmentId>) -> Self {
        let mut readers = vec![0; corpus.parents.len()];
        for output in outputs {
            for part in corpus.ancestors(Text::new(output, 0)) {
                let count = &mut readers[part.segment.0 as usize];
                if *count == 2 {
                    // Every segment before it is shared too.
                    break;
                }
                *count += 1;
            }
        }
        Self { readers }
    }

    /// The leading tokens of a path that another request may have too. It is `u32::MAX` if that
    /// goes for any of its output.
    pub(crate) fn shared_tokens(&self, path: &Path) -> u32 {
        let is_shared = |part: &&Text| self.readers[part.segment.0 as usize] > 1;
        path.0.iter().rfind(is_shared).map_or(0, |part| part.tokens)
    }
}

/// A request's text, unrolled: one prefix for the end of each segment, shortest first.
///
/// The last segment is the output, which has no end here, so a path never tells its length.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Path(Vec<Text>);

impl Path {
    /// Makes this the path of the request whose output is the segment `answer`, keeping its buffer.
    pub fn trace(&mut self, corpus: &Corpus, answer: SegmentId) {
        self.0.clear();
        let endless = Text::new(answer, u32::MAX);
        self.0.extend(corpus.ancestors(endless));
        self.0.reverse();
    }

    /// Makes this a copy of `other`, keeping its buffer.
    pub fn copy_from(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }

    /// The segment of the token at `position`.
    #[inline]
    pub fn segment_at(&self, position: u32) -> SegmentId {
        self.part_at(position).segment
    }

    /// The segment of the output.
    #[inline]
    pub fn answer(&self) -> SegmentId {
        self.0.last().map_or(SegmentId::ROOT, |part| part.segment)
    }

    /// The text up to the end of the segment that holds `position`.
    #[inline]
    pub fn part_at(&self, position: u32) -> Text {
        self.0[self.index_at(position)]
    }

    /// The part that covers `tokens`. It can only be asked about those.
    pub(crate) fn slice(&self, tokens: Range<u32>) -> Self {
        let first = self.index_at(tokens.start);
        let last = self.index_at(tokens.end - 1);
        let cut = |part: &Text| Text::new(part.segment, part.tokens.min(tokens.end));
        Self(self.0[first..=last].iter().map(cut).collect())
    }

    /// The first position at which two paths differ or one ends, given that they agree before `start`.
    pub(crate) fn agreement(&self, other: &Self, start: u32) -> u32 {
        let ours = &self.0[self.index_at(start)..];
        let theirs = &other.0[other.index_at(start)..];
        let mut agreed = start;
        for (our_part, their_part) in ours.iter().zip(theirs) {
            if our_part.segment != their_part.segment {
                break;
            }
            agreed = our_part.tokens.min(their_part.tokens);
        }
        agreed
    }

    fn index_at(&self, position: u32) -> usize {
        self.0.partition_point(|part| part.tokens <= position)
    }
}

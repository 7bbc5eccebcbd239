//! Functions tabulated on a logarithmic grid, and read back with no logarithm and no search.
//!
//! The exponent and leading mantissa bits of a float are the index of its cell, and the remaining
//! bits are its linear position inside it. Past the last knot, the last cell's line goes on.

/// Knots from 1 to 2^`OCTAVES`, with 2^`BITS` equal cells in each octave.
struct Axis<const BITS: u32, const OCTAVES: usize>;

impl<const BITS: u32, const OCTAVES: usize> Axis<BITS, OCTAVES> {
    const CELLS: usize = OCTAVES << BITS;
    const SHIFT: u32 = f64::MANTISSA_DIGITS - 1 - BITS;

    fn knot(index: usize) -> f64 {
        f64::from_bits(1f64.to_bits() + ((index as u64) << Self::SHIFT))
    }

    fn knots() -> impl Iterator<Item = f64> {
        (0..=Self::CELLS).map(Self::knot)
    }

    /// The cell of `x`, and how far through it `x` lies.
    #[inline]
    fn locate(x: f64) -> (usize, f64) {
        let bits = x.to_bits().saturating_sub(1f64.to_bits());
        let cell = (bits >> Self::SHIFT) as usize;
        if cell < Self::CELLS {
            let rest = (bits & ((1 << Self::SHIFT) - 1)) as i64;
            return (cell, rest as f64 / (1u64 << Self::SHIFT) as f64);
        }
        let (low, high) = (Self::knot(Self::CELLS - 1), Self::knot(Self::CELLS));
        (Self::CELLS - 1, (x - low) / (high - low))
    }
}

#[inline]
fn between(low: f64, high: f64, share: f64) -> f64 {
    low + (high - low) * share
}

/// Makes every `stride`-th value rise: each becomes the mean of the most before it and the least
/// after it. Where a library picks a poor kernel for one size, other releases pick differently.
fn make_rising(values: &mut [f64], stride: usize) {
    let mut least: Vec<f64> = values.iter().step_by(stride).copied().collect();
    for at in (1..least.len()).rev() {
        least[at - 1] = least[at - 1].min(least[at]);
    }
    let mut most = 0f64;
    for (value, least) in values.iter_mut().step_by(stride).zip(least) {
        most = most.max(*value);
        *value = (most + least) / 2.0;
    }
}

/// Sixteen cells an octave put a knot on every usual graph size.
type Tokens = Axis<4, 16>;

/// `N` times that rise with a count of tokens.
#[derive(Debug, Clone)]
pub(super) struct Curve<const N: usize>(Vec<[f64; N]>);

impl<const N: usize> Curve<N> {
    pub fn new(times: impl Fn(f64) -> [f64; N]) -> Self {
        // Knots between whole counts, and most of those where curves are straight, need no call.
        let is_sampled = |index: usize| match Tokens::knot(index) {
            tokens if tokens > 1024.0 => index.is_multiple_of(4),
            tokens => tokens == f64::from(tokens as u32),
        };
        let mut values = vec![times(1.0)];
        for index in (1..=Tokens::CELLS).filter(|&index| is_sampled(index)) {
            let (from, high) = (values.len() - 1, times(Tokens::knot(index)));
            let low = values[from];
            values.extend((from + 1..=index).map(|at| {
                let share = (at - from) as f64 / (index - from) as f64;
                std::array::from_fn(|part| between(low[part], high[part], share))
            }));
        }
        (0..N).for_each(|part| make_rising(&mut values.as_flattened_mut()[part..], N));
        Self(values)
    }

    #[inline]
    pub fn at(&self, tokens: f64) -> [f64; N] {
        let (cell, share) = Tokens::locate(tokens);
        let (low, high) = (self.0[cell], self.0[cell + 1]);
        std::array::from_fn(|part| between(low[part], high[part], share))
    }
}

type Octaves = Axis<0, 18>;
const SIDE: usize = Octaves::CELLS + 1;

/// A time that rises with a count of queries and with the keys that each attends to.
#[derive(Debug, Clone)]
pub(super) struct Table(Box<[f64; SIDE * SIDE]>);

impl Table {
    pub fn new(time: impl Fn(f64, f64) -> f64) -> Self {
        let mut values = Box::new([0.0; SIDE * SIDE]);
        for (row, queries) in values.chunks_mut(SIDE).zip(Octaves::knots()) {
            row.iter_mut()
                .zip(Octaves::knots())
                .for_each(|(at, keys)| *at = time(queries, keys));
            make_rising(row, 1);
        }
        (0..SIDE).for_each(|column| make_rising(&mut values[column..], SIDE));
        Self(values)
    }

    /// The place of `queries`, which can be kept for many look-ups.
    #[inline]
    pub fn row(queries: f64) -> Row {
        let (cell, share) = Octaves::locate(queries);
        Row {
            start: cell * SIDE,
            share,
        }
    }

    #[inline(always)]
    pub fn along(&self, row: Row, keys: f64) -> f64 {
        let (column, across) = Octaves::locate(keys);
        let cell = &self.0[row.start + column..][..SIDE + 2];
        let line = |at: usize| between(cell[at], cell[at + 1], across);
        between(line(0), line(SIDE), row.share)
    }

    #[inline]
    pub fn at(&self, queries: f64, keys: f64) -> f64 {
        self.along(Self::row(queries), keys)
    }
}

/// A place between two rows of a [`Table`].
#[derive(Debug, Clone, Copy)]
pub(super) struct Row {
    start: usize,
    share: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn straight_lines_are_exact_inside_and_beyond_the_knots() {
        let curve = Curve::new(|tokens| [3.0 + 2.0 * tokens]);
        let table = Table::new(|queries, keys| 5.0 + queries * keys);
        for x in [1.0, 3.0, 37.0, 1500.0, 65536.0, 1e9] {
            assert!((curve.at(x)[0] / (3.0 + 2.0 * x) - 1.0).abs() < 1e-9, "{x}");
            assert!(
                (table.at(x, 777.0) / (5.0 + x * 777.0) - 1.0).abs() < 1e-9,
                "{x}"
            );
        }
    }

    #[test]
    fn a_dip_is_levelled() {
        let mut values = [1.0, 4.0, 2.0, 5.0];
        make_rising(&mut values, 1);
        assert_eq!(values, [1.0, 3.0, 3.0, 5.0]);
    }
}

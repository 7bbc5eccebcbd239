//! Traces that are tables.

use super::format::Layout;
use super::row::{Cells, Row};
use crate::{Error, Table};

/// Hands each row of `table` to `sink`.
pub(super) fn read(
    mut table: Table,
    layout: &Layout,
    mut sink: impl FnMut(&mut Row) -> Result<(), Error>,
) -> Result<(), Error> {
    let names = table.header().names.iter().enumerate();
    let columns: Vec<_> = names
        .filter_map(|(i, name)| Some((i, layout.column(name)?)))
        .collect();
    let mut cells = Cells::new(layout, table.notation);
    let mut row = Row::default();
    while table.next_row()? {
        row.clear();
        row.line = table.line();
        for &(index, column) in &columns {
            let stored = cells.set(&mut row, column, table.cell(index));
            stored.map_err(|fault| table.cell_error(index, &fault))?;
        }
        cells
            .complete(&mut row)
            .map_err(|fault| table.error(fault))?;
        sink(&mut row)?;
    }
    Ok(())
}

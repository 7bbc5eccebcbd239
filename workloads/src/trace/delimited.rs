//! Traces that are tables.

use super::layout::TraceLayout;
use super::row::{CellReader, TraceRow};
use crate::{CsvTable, Error};

/// Hands each row of `table` to `sink`.
pub(super) fn read(
    mut table: CsvTable,
    layout: &TraceLayout,
    mut sink: impl FnMut(&mut TraceRow) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut columns = Vec::new();
    for (index, name) in table.header().names.iter().enumerate() {
        if let Some(column) = layout.column(name) {
            columns.push((index, column));
        }
    }
    let mut cells = CellReader::new(layout, table.notation);
    let mut row = TraceRow::default();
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

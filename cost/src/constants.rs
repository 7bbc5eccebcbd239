//! The rows of `data/constants.txt`, which gives the unit, the basis and the source of each.

include!(concat!(env!("OUT_DIR"), "/constants.rs"));

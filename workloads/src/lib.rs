//! Load generators and trace readers for dryserve.

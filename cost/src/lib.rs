//! Model shapes, GPU profiles and step times for dryserve.

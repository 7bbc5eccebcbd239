//! Scheduling policies and routers for dryserve.

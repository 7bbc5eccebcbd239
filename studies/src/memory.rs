//! Refusing a run that memory cannot hold, since an allocation that fails would abort the process.

use dryserve_reports::text::count;
use dryserve_sim::{Arrival, Detail, Nanos, Observer, Record, RequestId, Workload};

use crate::Error;

/// Runs of fewer requests, and backlogs of fewer, are taken to fit.
const ALWAYS_FITS: usize = 1 << 17;
/// What a run and its summary keep for each request, beside the workload.
const REQUEST_BYTES: usize = size_of::<Record>() + 13;
/// What a request takes on its way to a scheduler, and once there, in lists that grow by doubling.
const SENT_BYTES: usize = 48;
const OPEN_BYTES: usize = 1000;

/// Stops a run whose backlog has no room to double.
#[derive(Debug)]
pub(crate) struct MemoryWatch {
    /// By request. One arrives again after a prefill pool or a lost replica, and still counts once.
    is_open: Vec<bool>,
    open: usize,
    /// The size of backlog at which memory is next tried.
    next_check_at: usize,
    is_out_of_memory: bool,
}

impl MemoryWatch {
    /// A watch for a run of `workload`, unless it is too small to need one.
    pub fn new(workload: &Workload) -> Result<Option<Self>, Error> {
        let requests = &workload.requests;
        if requests.len() < ALWAYS_FITS {
            return Ok(None);
        }
        let at_once = requests
            .iter()
            .take_while(|request| request.arrival == Nanos::ZERO);
        let sent = if workload.max_concurrency.is_some() {
            0
        } else {
            at_once.count()
        };
        if !has_room(requests.len() * REQUEST_BYTES + sent * SENT_BYTES) {
            let requests = count(requests.len() as u64);
            return Err(Error::Input(format!(
                "there is not enough memory to simulate {requests} requests: use a part"
            )));
        }
        let is_open = vec![false; requests.len()];
        Ok(Some(Self {
            is_open,
            open: 0,
            next_check_at: ALWAYS_FITS,
            is_out_of_memory: false,
        }))
    }

    /// Fails if it has stopped the run.
    pub fn conclude(self) -> Result<(), Error> {
        if !self.is_out_of_memory {
            return Ok(());
        }
        Err(Error::Input(format!(
            "there is not enough memory for a backlog of over {} requests: send fewer, or lower \
             the rate",
            count(self.next_check_at as u64 / 2)
        )))
    }
}

impl Observer for MemoryWatch {
    fn detail(&self) -> Detail {
        Detail::Requests
    }

    fn on_arrival(&mut self, arrival: &Arrival<'_>) {
        let is_open = &mut self.is_open[arrival.id as usize];
        if !*is_open {
            *is_open = true;
            self.open += 1;
        }
        if self.open == self.next_check_at && !self.is_out_of_memory {
            self.is_out_of_memory = !has_room(self.open * OPEN_BYTES);
            self.next_check_at = 2 * self.open;
        }
    }

    fn on_finish(&mut self, id: RequestId, _: &Record) {
        let is_open = &mut self.is_open[id as usize];
        if *is_open {
            *is_open = false;
            self.open -= 1;
        }
    }

    fn wants_to_stop(&self) -> bool {
        self.is_out_of_memory
    }
}

fn has_room(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let fits = trial.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(trial);
    fits
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Comparison, Registry, Scenario};

    #[test]
    fn a_request_that_passes_several_replicas_leaves_no_backlog() {
        let mut scenario = Scenario {
            replicas: Some(2),
            ..Scenario::default()
        };
        scenario.workload.num_prompts = Some(40);
        scenario.fleet.prefill_replicas = Some(1);
        scenario.fleet.lose_replica_at = vec![0.5];
        let Comparison { fleets, load, .. } =
            Comparison::single(&scenario, &Registry::default()).unwrap();
        let mut watch = MemoryWatch {
            is_open: vec![false; 40],
            open: 0,
            next_check_at: 41,
            is_out_of_memory: false,
        };
        let result = fleets[0]
            .simulate(&load.workload, 0, &mut [&mut watch])
            .unwrap();
        assert!(result.totals.retries > 0);
        assert_eq!((watch.open, watch.next_check_at), (0, 41));
    }
}

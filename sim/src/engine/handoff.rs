//! Separate prefill and decode pools: moving a prompt's KV from one replica to another.
//!
//! A prefill replica computes the prompt, and keeps its pages until they have been sent. The decode
//! replica takes the offer once it has pages to receive into and no earlier arrival is waiting.

use std::collections::VecDeque;

use super::Run;
use super::fleet::Event;
use super::intake::Incoming;
use super::replica::Replica;
use crate::{Nanos, Outcome, PagesAside, RequestId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Whole,
    Prefill,
    Decode,
}

/// The KV of a prompt, waiting on its prefill replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offer {
    pub id: RequestId,
    pub source: u32,
    pub pages: PagesAside,
}

/// The link that all transfers share, one after another.
#[derive(Debug, Clone, Copy, Default)]
pub struct Link {
    pub nanos_per_token: f64,
    pub free: Nanos,
}

#[derive(Debug, Default)]
pub struct Handoffs {
    /// On a decode replica: offers not yet taken, and requests that have their KV but no batch yet.
    offers: VecDeque<Offer>,
    pub unadmitted: Vec<RequestId>,
    /// On a prefill replica: pages whose KV has been sent.
    sent: Vec<PagesAside>,
}

impl Handoffs {
    pub fn offered(&self) -> impl Iterator<Item = RequestId> + '_ {
        self.offers.iter().map(|offer| offer.id)
    }

    /// A request is waiting no longer.
    pub fn admitted(&mut self, id: RequestId) {
        self.unadmitted.retain(|&other| other != id);
    }
}

impl Replica<'_> {
    /// On a prefill replica: a prompt is computed.
    pub(super) fn hand_off(&mut self, id: RequestId, run: &mut Run<'_>) {
        let pages = self
            .engine
            .scheduler
            .set_aside(run.workload.requests[id as usize].prompt_len, false);
        self.load.requests -= 1;
        run.post(
            self.now,
            Event::Offer(Offer {
                id,
                source: self.load.replica,
                pages: pages.unwrap_or_default(),
            }),
        );
    }

    /// On a decode replica: the router has chosen it for a prompt.
    pub(super) fn offer(&mut self, offer: Offer, now: Nanos) {
        self.handoffs.offers.push_back(offer);
        (self.news, self.load.requests) = (self.news.min(now), self.load.requests + 1);
    }

    /// On a prefill replica: a transfer is over.
    pub(super) fn sent(&mut self, pages: PagesAside, now: Nanos) {
        self.handoffs.sent.push(pages);
        self.news = self.news.min(now);
    }

    /// Frees the pages that have been sent, and starts the transfers that can start.
    pub(super) fn exchange(&mut self, run: &mut Run<'_>) {
        self.news = Nanos::NEVER;
        self.handoffs
            .sent
            .drain(..)
            .for_each(|pages| self.engine.scheduler.give_back(pages));
        while let Some(&offer) = self
            .handoffs
            .offers
            .front()
            .filter(|_| self.handoffs.unadmitted.is_empty())
        {
            let (request, mut done) = (&run.workload.requests[offer.id as usize], self.now);
            if let Err(reason) = self.output_limits(request) {
                self.record_end(offer.id, Outcome::Rejected(reason), run);
            } else {
                let pages @ Some(_) = self.engine.scheduler.set_aside(request.prompt_len, true)
                else {
                    return;
                };
                done = run.link.free.max(self.now)
                    + Nanos::from_nanos(run.link.nanos_per_token * f64::from(request.prompt_len));
                run.link.free = done;
                self.totals.transferred_tokens += u64::from(request.prompt_len);
                self.inbox.push_back(Incoming {
                    at: done,
                    id: offer.id,
                    pages,
                });
            }
            self.handoffs.offers.pop_front();
            run.post(done, Event::Sent(offer));
        }
    }

    /// Lets the prefill replicas free what this one will never take.
    pub(super) fn refuse_offers(&mut self, run: &mut Run<'_>) {
        self.handoffs
            .offers
            .drain(..)
            .for_each(|offer| run.post(self.now, Event::Sent(offer)));
    }
}

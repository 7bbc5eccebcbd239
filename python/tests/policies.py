"""Policies that several tests share."""

import dryserve


class FirstCome(dryserve.Policy):
    """vLLM's rules, on a batcher."""

    def __init__(self, engine):
        self.batcher, self.waiting = dryserve.Batcher(engine), []

    def add(self, request):
        self.waiting.append(request)

    def remove(self, request):
        if not self.batcher.remove(request):
            self.waiting.remove(request)

    def schedule(self, step):
        self.batcher.continue_all(step)
        self.waiting[:0] = self.batcher.take_preempted()
        while self.waiting and self.batcher.run(step, self.waiting[0]):
            del self.waiting[0]


class ByHand(dryserve.Policy):
    """The same rules, with a call to the step for each request."""

    def __init__(self, engine):
        self.engine, self.running, self.waiting = engine, [], []

    def add(self, request):
        self.waiting.append(request)

    def remove(self, request):
        (self.running if request.is_running else self.waiting).remove(request)

    def schedule(self, step):
        budget = self.engine.max_num_batched_tokens
        for request in self.running:
            tokens = min(step.runnable_tokens(request), budget)
            while tokens and not step.schedule(request, tokens):
                victim = self.running.pop()
                step.preempt(victim)
                self.waiting.insert(0, victim)
                if victim is request:
                    return
            budget -= tokens
        while budget and self.waiting and not step.preemptions:
            tokens = min(step.runnable_tokens(self.waiting[0]), budget)
            is_full = len(self.running) == self.engine.max_num_seqs
            if is_full or not step.schedule(self.waiting[0], tokens):
                return
            self.running.append(self.waiting.pop(0))
            budget -= tokens

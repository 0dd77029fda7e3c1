"""The loop's one turn: plan a step, launch it, collect the one before."""

from culet.config.engine import EngineConfig
from culet.config.setup import Setup
from culet.engine.drafts import DraftControl
from culet.errors import EngineError
from culet.executor.executor import Executor
from culet.executor.pending import PendingStep
from culet.request import Request, Update
from culet.scheduler.acceptance import Acceptance
from culet.scheduler.admission import check_request
from culet.scheduler.scheduler import Scheduler


class Engine:
    """A loaded model that serves token ids. Call `step` while it is `busy`, all from one thread."""

    def __init__(self, config: EngineConfig) -> None:
        self._executor = Executor(config)
        self.model_config = self._executor.model_config
        self.limits = self._executor.memory.limits
        self.device_name = self._executor.device_name
        self.weight_format = self._executor.weight_format
        self.speculation = self._executor.speculation
        self._drafts = DraftControl(self.speculation) if self.speculation else None
        self._scheduler = Scheduler(self.limits, self._executor.memory.arena, config.enable_prefix_caching)
        self._pending: PendingStep | None = None
        self._fault: str | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    @property
    def setup(self) -> Setup:
        return Setup(self.device_name, self.weight_format, self.speculation.method if self.speculation else None)

    @property
    def acceptance(self) -> Acceptance:
        return self._scheduler.acceptance

    def add(self, request: Request) -> None:
        """Queue a request, or raise `InvalidRequestError`. Its id must differ from those of unfinished requests."""
        self._check_usable()
        check_request(request, self.limits, self.model_config.vocab_size)
        self._scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        """Drop a request, which gets no further update. An unknown or finished id is ignored."""
        self._scheduler.cancel(request_id)

    def step(self) -> list[Update]:
        """Launch the next step, then wait for the previous one and return what it yielded, which may be nothing."""
        self._check_usable()
        try:
            num_drafts = self._drafts.next_length(self._scheduler.num_running) if self._drafts else 0
            previous, plan = self._pending, self._scheduler.plan(num_drafts)
            self._pending = None if plan is None else self._executor.launch(plan)
            return [] if previous is None else self._collect(previous)
        except BaseException as error:
            # The host and the device may now disagree about lengths and pages, so later tokens could be wrong.
            self._fault = repr(error)
            raise

    def stats(self) -> dict[str, int | float]:
        return self._scheduler.stats() | {"ranks": 1}

    def close(self) -> None:
        """Free the device's memory. Unfinished requests are abandoned."""
        if not self._closed:
            self._closed, self._pending = True, None
            if self._drafts:
                self._drafts.log(self.acceptance)
            self._executor.close()

    def _collect(self, step: PendingStep) -> list[Update]:
        results = step.collect()
        updates = self._scheduler.collect(results)
        if self._drafts:
            self._drafts.observe(step, results, self.acceptance)
        return updates

    def _check_usable(self) -> None:
        if self._closed:
            raise EngineError("The engine is closed.")
        if self._fault:
            raise EngineError(f"The engine stopped in the middle of a step, on {self._fault}. Load the model again.")

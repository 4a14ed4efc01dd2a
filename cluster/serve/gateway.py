"""Admits requests to the driver, and hands its deliveries to their answers. It runs on the HTTP thread."""

from collections.abc import Callable, Iterable, Sequence

from cluster.driver.experiment import Experiment
from cluster.protocol.commands import Deliver
from cluster.protocol.events import ClientAbort, ClientSubmit, Drain, Event
from cluster.protocol.workload import WorkItem
from cluster.serve.answer import Answer
from cluster.serve.errors import ApiError


class Gateway:
    """Each request joins the experiment's items, which is where the output check and the report look."""

    def __init__(
        self,
        experiment: Experiment,
        post: Callable[[Event], None],
        max_requests: int,
        now_ns: Callable[[], int],
    ) -> None:
        self.now_ns = now_ns  # the driver's clock
        self._experiment = experiment
        self._post = post
        self._max_requests = max_requests
        self._open: dict[int, Answer] = {}  # until the driver ends them, however far their readers are
        self._closed: tuple[str, str] | None = ("starting", "the workers are starting")

    def check_health(self) -> None:
        if self._closed:
            raise ApiError(503, *self._closed)

    def check_room(self) -> None:
        self.check_health()
        if len(self._open) >= self._max_requests:
            message = f"the queue is full, with {len(self._open)} requests open (--max-requests); try later"
            raise ApiError(429, "queue_full", message)

    def submit(self, item: WorkItem, stops: Sequence[str], arrival_ns: int) -> Answer:
        self.check_room()
        request = len(self._experiment.items)
        self._open[request] = answer = Answer(request, item, self._experiment.tokenizer, stops)
        self._experiment.items.append(item)
        self._post(ClientSubmit(request, item, arrival_ns))
        return answer

    def leave(self, answer: Answer) -> None:
        """Its client has gone, with or without the whole answer."""
        if not answer.over:
            answer.over = True
            self._post(ClientAbort(answer.request))

    def deliver(self, deliveries: Iterable[Deliver]) -> None:
        for delivery in deliveries:
            answer = self._open.pop(delivery.request) if delivery.status else self._open[delivery.request]
            if not answer.over:
                answer.add(delivery)
                if answer.over and not delivery.status:
                    self._post(ClientAbort(answer.request, stop_string=True))

    def open(self) -> None:
        self._closed = None

    def drain(self) -> None:
        self._closed = self._closed or ("shutting_down", "the server is shutting down")
        self._post(Drain())

    def halt(self, code: str, message: str) -> None:
        """No request will be answered any more."""
        self._closed = code, message
        for answer in self._open.values():
            if not answer.over:
                answer.fail(ApiError(503, code, message))

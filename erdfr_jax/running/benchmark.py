"""One benchmark run: reads and checks everything, then threads the state through the sessions."""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from erdfr_jax import metrics, replay, sessions
from erdfr_jax.atomic import write_json
from erdfr_jax.config import Config
from erdfr_jax.data.catalogue import read_dataset
from erdfr_jax.data.images import LabelledImages
from erdfr_jax.data.protocol import Cut, cut
from erdfr_jax.errors import UserError
from erdfr_jax.reporting.progress import counting
from erdfr_jax.reporting.session_table import session_line
from erdfr_jax.running import cluster, forecast, scoring
from erdfr_jax.running.base_model import BaseSource, check_base_weights, find_base
from erdfr_jax.running.devices import device_summary
from erdfr_jax.running.results import results_of
from erdfr_jax.running.supervisor import Supervisor
from erdfr_jax.starting import network_for
from erdfr_jax.storage.arrays import checksum, restored, restored_state, to_arrays, under
from erdfr_jax.storage.model_folder import Model, event
from erdfr_jax.storage.workdir import Workdir
from erdfr_jax.training.generator import new_adversaries
from erdfr_jax.training.inference import Progress
from erdfr_jax.training.stage import Stage
from erdfr_jax.training.state import Pool, SessionState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: Config
    preset: str
    cut: Cut
    source: BaseSource
    images: list[LabelledImages]  # Of each session.
    base_checksum: int
    examiner: scoring.Examiner
    supervisor: Supervisor

    @property
    def root(self) -> Path:
        return self.supervisor.workdir.root

    def rng(self, session: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, session, 1])

    def results(self) -> dict[str, Any]:
        return results_of(self.supervisor.results, self.cut, self.config, self.preset, self.source)

    @contextlib.contextmanager
    def progress(self, label: str, total: int) -> Iterator[Progress]:
        with counting(f"session {self.supervisor.session} {label}", total) as advance:

            def report(count: int) -> None:
                advance(count)
                self.supervisor.stop_if_asked()

            yield report


def run_benchmark(config: Config, preset: str, root: Path) -> dict[str, Any]:
    """Runs or resumes the benchmark in the workdir `root`, and returns its results."""
    workdir = Workdir(root)
    with workdir.locked() if cluster.is_writer() else contextlib.nullcontext():
        run, base_stage = prepare(workdir.settled(config), preset, workdir)
        with run.supervisor.handling_signals():
            run_sessions(run, base_stage)
    cluster.wait_for_all()
    return run.results()


def run_sessions(run: Run, base_stage: Stage | None) -> None:
    supervisor, config = run.supervisor, run.config
    if supervisor.session == 0:
        state = base_session(run, base_stage)
        finish_session(run, state, state, None)
    else:
        state = resumed_state(run)
    for session in range(supervisor.session, len(run.images)):
        source = replay.data_free(config, first=session == 1)
        if config.method == "real_replay" and config.incremental.replay_size:
            source = replay.stored_images(config, run.images[:session])
        old, shots = state, run.images[session]
        state, pool = sessions.learn_session(
            old, shots, source, config, run.rng(session), supervisor.run_stage
        )
        finish_session(run, old, state, pool)
    if cluster.is_writer():
        # A finished run gives back whichever of these has been deleted.
        if not supervisor.workdir.has_complete_results():
            write_json(run.root / "results.json", run.results())
        if not (run.root / "model").exists():
            save_model(run, state, "model")


def base_session(run: Run, stage: Stage | None) -> SessionState:
    source, data = run.source, run.images[0]
    with run.progress("features", len(data.labels)) as progress:
        state = source.finished or sessions.learn_base(
            source.start, stage, data, run.config, run.supervisor.run_stage, progress
        )
    save_model(run, state, "base")
    # Room for every class now, so that no step sees a second shape.
    head = state.classifier.head.with_room_for(run.cut.classes[-1].stop)
    return state.replace(classifier=state.classifier.replace(head=head))


def finish_session(run: Run, old: SessionState, state: SessionState, pool: Pool | None) -> None:
    """Scores and saves. The checkpoint comes last: once it is there, so is all the rest."""
    session, classifier = run.supervisor.session, state.classifier
    with run.progress("scoring", len(run.examiner.test.labels)) as progress:
        predictions, labels = run.examiner.examine(state, progress)
    result: dict[str, Any] = {"session": session, "classes": int(classifier.head.classes)}
    result |= metrics.session_metrics(predictions, labels, len(run.cut.classes[0]))
    result |= scoring.replay_summary(old.classifier, pool)
    result |= {"scale": float(classifier.head.scale), "offset": float(classifier.head.bias[-1])}
    if session == len(run.images) - 1 and cluster.is_writer():
        save_model(run, state, "model")
        generated = pool if run.config.method == "erdfr" else None
        confusion = metrics.confusion(predictions, labels)
        scoring.save_details(run.root / "details.npz", confusion, classifier, generated)
    run.supervisor.finish_session(state, result)
    if cluster.is_writer():
        write_json(run.root / "results.json", run.results())
        log.info(session_line(run.supervisor.results[-1]))


def save_model(run: Run, state: SessionState, name: str) -> None:
    if cluster.is_writer():
        names = tuple(run.cut.dataset.class_names[: int(state.classifier.head.classes)])
        history = [
            event(
                "train",
                len(run.cut.classes[0]),
                settings=run.source.settings,
                images=run.base_checksum,
            )
        ]
        history += [
            event("learn", new.stop, method=run.config.method)
            for new in run.cut.classes[1:]
            if new.stop <= len(names)
        ]
        Model(state, names, tuple(history)).save(run.root / name, overwrite=True)


def resumed_state(run: Run) -> SessionState:
    arrays = run.supervisor.state
    state = restored_state(arrays, run.source.start.network, cosine=True)
    if carried := under("adversaries", arrays):
        template = new_adversaries(state.classifier, run.config.generator, run.rng(0))
        state = state.replace(adversaries=restored(template, carried))
    return state


def load_images(plan: Cut) -> tuple[list[LabelledImages], LabelledImages]:
    train = plan.dataset.train
    return [train.select(rows) for rows in plan.rows], plan.dataset.test.select(plan.test_rows)


def checksum_of(parts: list[LabelledImages]) -> int:
    return checksum(to_arrays([vars(part) for part in parts]))


def prepare(config: Config, preset: str, workdir: Workdir) -> tuple[Run, Stage | None]:
    """Does all that can fail on bad input, before any training."""
    check_base_weights(config)
    plan = cut(read_dataset(config, network_for(config).preprocessing), config)
    source = find_base(config, len(plan.classes[0]))
    supervisor = Supervisor(workdir, config.checkpoint_seconds)
    done, total = supervisor.session, len(plan.classes)
    with ThreadPoolExecutor() as pool:
        generator = forecast.rehearsal_stage(source.start, plan, config) if done < total else None
        compiling = forecast.compile_ahead(generator, pool)
        images, test = load_images(plan)
        base_checksum = checksum_of(images[:1])
        source.check_images(base_checksum, config)
        inputs = {
            "base images": base_checksum,
            "shots": checksum_of(images[1:]),
            "test images": checksum_of([test]),
        }
        if source.start.origin != "random":
            inputs["starting weights"] = checksum(to_arrays(source.start.variables))
        workdir.claim(config, inputs, write=cluster.is_writer())
        progress = checksum(to_arrays([inputs, done, supervisor.iterations]))
        if len(set(cluster.from_all(progress))) > 1:
            raise UserError("The hosts see different data or checkpoints. Share one --workdir.")
        examiner = scoring.Examiner(test)
        run = Run(config, preset, plan, source, images, base_checksum, examiner, supervisor)
        base = None if done else sessions.plan_base(source.start, images[0], config, run.rng(0))
        base = base and base.placed()
        for future in compiling + forecast.compile_ahead(base, pool):
            future.result()
    if done < total:
        announce(run, forecast.expected_seconds(source.start, plan, config, base, generator, done))
    return run, base


def announce(run: Run, seconds: float) -> None:
    protocol, device, supervisor = run.cut.protocol, device_summary(), run.supervisor
    shots = "standard lists" if run.cut.standard else f"draw {protocol.draw_seed}"
    log.info(
        f"{run.config.method} on {run.config.dataset}: {protocol.base_classes} base classes, then "
        f"{protocol.sessions} sessions of {protocol.ways}-way {protocol.shots}-shot ({shots})"
    )
    if supervisor.newest:
        log.info(f"Resuming {run.root} in session {supervisor.session}")
    log.info(
        f"Expected time on {device['count']} x {device['kind']}: about {forecast.in_words(seconds)}"
    )
    if device["platform"] == "cpu" and seconds > 3600:
        quick = "" if run.config.quick else " Or add --quick for a first look in minutes."
        log.info(
            "This is a CPU. A GPU or TPU would make it far shorter (on Colab: Runtime > Change "
            f"runtime type).{quick}"
        )

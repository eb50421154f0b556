"""Loading: reads a rank's partitions, agrees with the other ranks on what they mean, and encodes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.diagnostics import evaluation_set_context
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.ingest.checksum import DataChecksum, checksum_rows
from gpuboost.data.ingest.encode import IngestedPartitions
from gpuboost.data.ingest.infer_schema import require_label_unlike_numbers, type_warnings
from gpuboost.data.ingest.spill import SpillBuffer
from gpuboost.data.roles import ColumnRoles
from gpuboost.data.schema import Schema
from gpuboost.data.zeros import require_zeros_as_in_training, zero_storage_of
from gpuboost.engine.boosting.margins import require_margin_width
from gpuboost.engine.class_weights import ClassWeight, weights_by_class
from gpuboost.engine.continuation import continued_schema, continued_task
from gpuboost.engine.job import DatasetSpec, Job, RankPartitions
from gpuboost.engine.learner import Learner
from gpuboost.engine.model_header import DatasetChecksums, ModelHeader, require_same_data
from gpuboost.engine.task import LabelInfo, LearningTask
from gpuboost.errors import DataError
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import ModelData
from gpuboost.runtime.budget import MemoryBudget
from gpuboost.runtime.cpu.threads import Threads


@dataclass(frozen=True, kw_only=True)
class RawDataset:
    """One rank's inputs as float32 blocks, before binning."""

    spec: DatasetSpec
    schema: Schema
    labels: LabelInfo
    task: LearningTask  # Of the learner that it was loaded for.
    rows: list[EncodedRows]  # By input.
    warnings: tuple[str, ...]
    bytes_moved: int  # To this rank, in pairing labels with their rows.
    # Unless the job resumes, they are left to binning, which reads all rows anyway.
    checksums: DatasetChecksums | None = None

    def with_checksums(self, by_input: Sequence[DataChecksum]) -> "RawDataset":
        evals = {name: by_input[index] for name, index in self.spec.evals.items()}
        return replace(self, checksums=DatasetChecksums(by_input[0], evals))

    def task_for(self, learner: Learner) -> LearningTask:
        """Return the task of another learner with the same `binning_key`."""
        task = learner.define_task(self.labels, Communicator(SingleRank()), self.task.classes)
        for rows in self.rows:
            require_margin_width(rows, task.outputs)
        return task

    def warnings_for(self, task: LearningTask) -> tuple[str, ...]:
        """Return the warnings about the data, and those about `task`."""
        return (*(text for text in self.warnings if text not in self.task.warnings), *task.warnings)

    def header(self, empty: Ensemble) -> ModelHeader:
        """Return the header of a model on this data, from an ensemble without trees."""
        return ModelHeader(ModelData(empty, self.schema, self.task.classes, {}, None), self.checksums)


def load(
    job: Job, inputs: Sequence[RankPartitions], comm: Communicator, threads: Threads, budget: MemoryBudget
) -> RawDataset:
    """Read and encode all inputs. If the job resumes, raise unless they hold the same rows as before."""
    spec, init_model = job.data, job.learner.init_model
    is_interval, spill = job.learner.params.objective == "survival:aft", SpillBuffer(budget)
    known = init_model.schema if init_model else None
    reader = IngestedPartitions(
        inputs[0], _training_roles(job), comm, is_interval, spill, known, threads=threads
    )
    schema, task, warnings = _interpret(reader, job, comm)
    if class_weight := job.learner.params.loaded_class_weight:
        _weigh_classes(reader, class_weight, task)
    rows, bytes_moved, labels = [_encode(reader, schema, task)], reader.bytes_moved, _label_info(reader)
    if not init_model:
        schema = replace(schema, zeros=zero_storage_of(reader.zero_counts()))

    names = {index: name for name, index in spec.evals.items()}
    for index in range(1, len(inputs)):
        with evaluation_set_context(names[index]):
            roles = spec.roles[index].for_schema(schema, task.classes)
            reader = IngestedPartitions(
                inputs[index], roles, comm, is_interval, spill, schema, infers_schema=False, threads=threads
            )
            rows.append(_encode(reader, schema, task))
            bytes_moved += reader.bytes_moved
            warnings += tuple(f"Evaluation set {names[index]!r}: {text}" for text in reader.unseen_warnings())

    raw = RawDataset(
        spec=spec,
        schema=schema,
        labels=labels,
        task=task,
        rows=rows,
        warnings=warnings,
        bytes_moved=bytes_moved,
    )
    if job.resumption and spec.has_checksums:
        raw = raw.with_checksums([checksum_rows(one, threads, comm) for one in rows])
        assert raw.checksums
        require_same_data(job.resumption.header, schema, task, raw.checksums)
    return raw


def _training_roles(job: Job) -> ColumnRoles:
    """Have files read as they were for any earlier trees. A column that was empty may now be anything."""
    roles, earlier = job.data.roles[0], job.earlier_model
    if earlier is None:
        return roles
    used = tuple(feature for feature in earlier.schema.features if feature.kind != FeatureKind.EMPTY)
    classes = earlier.classes if job.learner.init_model else None
    return replace(roles, requests=roles.for_schema(replace(earlier.schema, features=used), classes).requests)


def _interpret(
    reader: IngestedPartitions, job: Job, comm: Communicator
) -> tuple[Schema, LearningTask, tuple[str, ...]]:
    """Return the training data's schema, the learning task, and any warnings."""
    learner, init_model, earlier = job.learner, job.learner.init_model, job.earlier_model
    if job.data.has_classes and "number" in reader.labels.kinds:
        reader.labels = replace(reader.labels, kinds=reader.labels.kinds - {"number"} | {"category"})
    schema = reader.find_schema(learner.params.missing, earlier.schema if earlier else None)
    labels = replace(_label_info(reader), partitions=reader.partitions)
    task = learner.define_task(labels, comm, init_model.classes if init_model else None)
    if learner.params.objective is None and not (job.data.has_classes or earlier):
        require_label_unlike_numbers(reader.label_name, task.classes)
    warnings = (*reader.precision_warnings(schema, task.classes), *type_warnings(schema), *task.warnings)
    if init_model:
        schema, task = continued_schema(init_model.schema, schema), continued_task(init_model, task)
    return learner.adapt_schema(schema), task, warnings


def _weigh_classes(reader: IngestedPartitions, given: ClassWeight, task: LearningTask) -> None:
    if not task.classes:
        raise DataError(
            f"class_weight needs classes, and {(task.custom_objective or task.objective).name} has none. "
            "Name a classifier's objective, or give each row a weight instead."
        )
    if reader.labels.columns > 1:
        raise DataError(
            f"class_weight needs one column of classes, but the {reader.label_name} has "
            f"{reader.labels.columns}. Give each row a weight instead."
        )
    totals = reader.class_totals(task.objective.task, task.classes)
    reader.weigh_classes(weights_by_class(given, task.classes, totals))


def _label_info(reader: IngestedPartitions) -> LabelInfo:
    return LabelInfo(reader.labels, reader.label_name, reader.has_groups)


def _encode(reader: IngestedPartitions, schema: Schema, task: LearningTask) -> EncodedRows:
    rows = reader.encode(schema, task.objective.task, task.classes)
    require_margin_width(rows, task.outputs)
    if schema.zeros:
        require_zeros_as_in_training(schema.zeros, reader.zero_counts())
    return rows

"""Which DataLoader each worker process belongs to. All that we read of an iterator is private API."""

from collections.abc import Iterator

from leakmagic.features.workers.owners import Loading, Owner, instances, own_field, owner
from leakmagic.heap.snapshot import Snapshot

_MODULE = "torch.utils.data.dataloader"
_EPOCHS = 100  # more than a check has runs, in case an epoch is one batch
_ITERABLE = 1  # of `_DatasetKind`


def loader_owners(snapshot: Snapshot) -> Iterator[Owner]:
    """An iterator does not refer to its loader, but shares its sampler. If the loader is gone, it stands for it."""
    objects = snapshot.objects
    for node in instances(snapshot, _MODULE, "_MultiProcessingDataLoaderIter"):
        iterator = objects[node]
        loaders = (
            loader for loader in instances(snapshot, _MODULE, "DataLoader") if _has_made(objects[loader], iterator)
        )
        loader, dataset = next(loaders, None), snapshot.find(id(own_field(iterator, "_dataset")))
        loading = Loading(
            node if dataset is None else dataset,
            _twin(iterator, is_loader=loader is not None),
            "" if loader is None else "{0}.num_workers = {0}.timeout = 0",
            own_field(iterator, "_worker_init_fn") is not None,
        )
        found = owner(node if loader is None else loader, own_field(iterator, "_workers"))
        yield found._replace(is_pool=True, loading=loading)


def _has_made(loader: object, iterator: object) -> bool:
    sampler = own_field(iterator, "_index_sampler")
    has_sampler = any(own_field(loader, name) is sampler for name in ("batch_sampler", "sampler"))
    return sampler is not None and has_sampler and own_field(loader, "dataset") is own_field(iterator, "_dataset")


def _twin(iterator: object, is_loader: bool) -> str:
    is_batched, kind = own_field(iterator, "_auto_collation") is True, own_field(iterator, "_dataset_kind")
    field = "{0}." if is_loader else "{0}._"
    if type(kind) is int and kind == _ITERABLE:  # it may be given no sampler
        size = own_field(own_field(iterator, "_index_sampler"), "batch_size")
        batching = f"batch_size={size if is_batched and type(size) is int else None}"
    else:
        name = "batch_sampler" if is_batched else "sampler"
        batching = f"{'' if is_batched else 'batch_size=None, '}{name}={field}{name if is_loader else 'index_sampler'}"
    twin = f"torch.utils.data.DataLoader(its_dataset, {batching}, collate_fn={field}collate_fn)"
    batches = f"itertools.chain(*[{twin}] * {_EPOCHS})"
    return f"import itertools, torch; its_dataset = {field}dataset; its_batches = {batches}"

"""The methods of Ray Data's datasets that Fleet lacks, and what to use instead."""

_BY_ADVICE = {
    "Do that on to_pandas(), and go on with from_pandas": "aggregate groupby join sort summary unique zip",
    "Compute it over iter_batches(), or on to_pandas()": "max mean min std sum",
    "Give one reader a list of all the paths, or from_arrow or from_pandas a list of tables": "mix union",
    "Use add_column": "with_column with_columns",
    "Use random_shuffle().limit(n)": "random_sample",
    "Use split_at_indices or train_test_split": "split_proportionately streaming_train_test_split",
    "Use iter_torch_batches": "iter_jax_batches iter_tf_batches to_tf to_torch",
    "`fleet profile` shows how long a job's ranks wait for their data": "explain stats",
}
_ADVICE = {name: advice for advice, names in _BY_ADVICE.items() for name in names.split()}


def explain(method: str) -> str:
    return f"Fleet's Dataset has no {method}. {_ADVICE.get(method, 'docs/data.md lists its methods')}."

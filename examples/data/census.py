"""Census-Income (KDD): is a person's income over $50,000, and have they never married?

The data are from the US Census Bureau, donated to the UCI repository by Lane and Kohavi.
"""

from pathlib import Path

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from examples.data.dataset import Arrays, reading
from examples.data.table import check_cells, read_table

SOURCE = "https://archive.ics.uci.edu/dataset/117/census+income+kdd"
TASKS = ("income", "never_married")
COLUMNS = (
    *("age", "worker_class", "industry_code", "occupation_code", "education", "hourly_wage"),
    *("enrolled", "marital_status", "industry", "occupation", "race", "hispanic_origin", "sex"),
    *("union_member", "unemployment_reason", "employment", "capital_gains", "capital_losses"),
    *("dividends", "tax_status", "previous_region", "previous_state", "household_detail"),
    *("household_summary", "sample_weight", "move_msa", "move_region", "move_within_region"),
    *("same_house", "previous_sunbelt", "employer_size", "parents_present", "father_country"),
    *("mother_country", "birth_country", "citizenship", "self_employed", "veteran_survey"),
    *("veteran_benefits", "weeks_worked", "year", "income"),
)
EXCLUDED = (
    *("income", "marital_status"),
    # Values such as "Joint both under 65" and "Child under 18 never married" state a label.
    *("tax_status", "household_detail", "household_summary", "parents_present"),
    # These are amounts of the income itself.
    *("hourly_wage", "capital_gains", "capital_losses", "dividends"),
    # This describes the survey's sampling, not the person.
    "sample_weight",
)
_NUMERIC = ["age", "employer_size", "weeks_worked"]
_CATEGORICAL = [name for name in COLUMNS if name not in (*EXCLUDED, *_NUMERIC)]
_INCOMES = ("- 50000.", "50000+.")
_MARITAL_STATUSES = (
    *("Never married", "Divorced", "Separated", "Widowed", "Married-spouse absent"),
    *("Married-civilian spouse present", "Married-A F spouse present"),
)


def load(path: Path | str) -> tuple[Arrays, Arrays]:
    """Returns a fixed 80/20 split of one census file: features and 0/1 targets `(n, 2)`.

    Duplicate rows are dropped first, so none lands on both sides. Numbers are standardised and
    categories one-hot encoded, both fitted on the training rows.
    """
    expected = "census-income.data or census-income.test: a table of 42 columns"
    with reading(Path(path), expected, SOURCE):
        table = read_table(Path(path), COLUMNS, _NUMERIC).drop_duplicates()
        for name, values in (("income", _INCOMES), ("marital_status", _MARITAL_STATUSES)):
            check_cells(table[name], table[name].isin(values), f"one of {values}")
        splits = train_test_split(table, test_size=0.2, random_state=0)
    encoder = make_column_transformer(
        (StandardScaler(), _NUMERIC),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _CATEGORICAL),
    ).fit(splits[0])
    train, test = (
        Arrays(
            encoder.transform(rows).astype(np.float32, order="C"),
            np.stack(
                [rows.income == "50000+.", rows.marital_status == "Never married"], axis=1
            ).astype(np.float32),
        )
        for rows in splits
    )
    return train, test

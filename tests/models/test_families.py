import pytest
import transformers

from support.families import CLASSES, PAGE, CannotBuild, check, published

PUBLISHED = published()
IS_NEWEST = f"transformers {transformers.__version__}" in PAGE.read_text()
REQUIRED = [
    *("gemma2", "gemma3", "gemma3_text", "phi3", "olmo2", "glm4", "granite", "smollm3"),
    *("qwen2_moe", "qwen3_next", "deepseek_v3", "gpt_oss", "qwen3_vl", "llama", "mixtral"),
]


def test_the_table_has_the_families_that_people_use():
    assert all(len(PUBLISHED[family]) >= 3 for family in REQUIRED)
    assert sum(len(operators) >= 3 for operators in PUBLISHED.values()) >= 50


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(CLASSES) if IS_NEWEST else REQUIRED)
def test_a_family_is_right_and_runs_what_the_table_says(family):
    try:
        ran = check(family)
    except CannotBuild as reason:
        assert family not in (PUBLISHED if IS_NEWEST else REQUIRED), reason
        pytest.skip(f"the stock model does not run tiny: {str(reason)[:100]}")
    assert ran == PUBLISHED.get(family, [])

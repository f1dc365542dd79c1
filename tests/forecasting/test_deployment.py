import pytest

from regraft import UserError
from regraft.forecasting.deployment import Deployment

MIX = [(2000, 300, 0.7), (32_000, 1000, 0.3)]


def kinds(lengths):
    return [(kind.prompt, kind.reply, pytest.approx(kind.share)) for kind in Deployment.of(lengths).lengths]


@pytest.mark.parametrize(
    "typed",
    [
        "2k+300:70%,32k+1k:30%",
        "2,000+300:70%, 32,000+1,000:30%",
        " 70% 2K + 300; 30 % of 32_000+1000 ",
        "2000+300 70%, 32000+1000 30%",
        "2k+0.3k=.7,0.032m+1k=0.3",
        "2000+300:70%,32000+1000",
        "32k+1k:0%, 2k+300:35%, 2k+300:35%, 32k+1k:30%",
        ["2k+300:70%", "32k+1k"],
    ],
)
def test_a_mix_is_read_however_it_is_typed(typed):
    assert sorted(kinds(typed), key=lambda kind: kind[0]) == MIX


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (8000, [(7500, 500, 1)]),
        ("8,000", [(7500, 500, 1)]),
        ("400", [(300, 100, 1)]),
        ("2000+300,500+100", [(2000, 300, 0.5), (500, 100, 0.5)]),
        ("1024,2048", [(768, 256, 0.5), (1548, 500, 0.5)]),
        ("1k:33%,2k:33%,4k:33%", [(750, 250, 1 / 3), (1500, 500, 1 / 3), (3500, 500, 1 / 3)]),
    ],
)
def test_a_length_alone_is_a_whole_request_and_unstated_shares_are_even(typed, expected):
    assert kinds(typed) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            ({"lengths": typed}, "cannot be read")
            for typed in ("", "long", "8k+", "-8k", "8.000", "2k:70,8k:30", "8 000")
        ),
        ({"lengths": "8k+0"}, "each need a token"),
        ({"lengths": "2k:70%,8k:20%"}, "add up to 90%"),
        ({"lengths": "2k:100%,8k"}, "leaves none"),
        ({"lengths": "130k+2k"}, "132,000 tokens, past the model's limit of 131,072"),
        ({"lengths": "2k+300,8k+300", "shared_prefix": "4k"}, "longer than the prompts of 2,000"),
        ({"shared_prefix": "150%"}, "a share of each prompt"),
        ({"weights": "int3"}, "Did you mean"),
        ({"gpus": 0}, "from 1 up"),
        ({"kv_memory": "40"}, "Give a unit"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        Deployment.of(**flags).settled(8000, 131_072)


def test_a_prefix_is_tokens_or_a_share_of_each_prompt():
    for typed, expected in (("1,000", [1000, 1000]), (1000, [1000, 1000]), ("50%", [1000, 16_000])):
        deployment = Deployment.of("2k+300,32k+1k", shared_prefix=typed)
        assert list(map(deployment.prefix_of, deployment.lengths)) == expected


@pytest.mark.parametrize("typed", [4, "4", "4-bit", "4 bits", "INT4", "AWQ", "w4a16"])
def test_four_bit_weights_have_many_names(typed):
    assert Deployment.of(weights=typed).weights == "int4"

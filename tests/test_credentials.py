"""Every credential here is made up."""

import pytest

from sapwood._credentials import masked

LETTERS = "aBcDeFgHiJkLmNoPqRsTuVwXyZaBcDeFgH"


@pytest.mark.parametrize(
    "source",
    [
        'password = "$"',
        "self.api_key = '$'  # it's mine",
        'API_KEY: str | None = "$"',
        'os.environ["WANDB_API_KEY"] = "$"',
        'os.environ.setdefault("HF_TOKEN", "$")',
        'key = os.getenv("OPENAI_KEY") or "$"',
        'config = {"lr": 0.1, "clientSecret": "$", "key": "image"}',
        'headers = {"X-Api-Key": f"$"}',
        'parser.add_argument(\n    "--api-key",\n    type=str,\n    default="$",\n)',
        'run(["upload", "--password", "$"])',
        'SECRET_KEY = (\n    b"$"\n)',
        'DB_PASSWORD = """$"""',
        'aws_secret_access_key="$"',
        'wandb.login("$")',
        '# wandb.login("$")',
        "# export WANDB_API_KEY=$",
        "# the password: $",
        'connect("host=db password=$ port=1")',
        'os.system("upload --api-key $ --now")',
        'json.loads(\'{"password": "$"}\')',
        'uri = "postgresql://me:$@db.invalid/runs"',
        'url = "https://data.invalid/a.pt?v=1&token=$&x=2"',
        'send("Bearer $")',
        'train.py:12   loss = score(x, api_key="$").log()',
    ],
)
def test_a_value_is_masked_for_its_name(source):
    assert masked(source.replace("$", "tea-for2")) == source.replace("$", "***")


@pytest.mark.parametrize("value", ["9f8e7d6c5b4a", "123e4567-e89b-12d3-a456-426614174000"])
@pytest.mark.parametrize("source", ['token = "$"', 'start(key="$")', 'MY_KEY = "$"'])
def test_a_random_value_is_masked_under_an_everyday_name(source, value):
    assert masked(source.replace("$", value)) == source.replace("$", "***")


@pytest.mark.parametrize(
    "value",
    [
        f"hf_{LETTERS}",
        f"ghp_{LETTERS}",
        f"sk-proj-{LETTERS}",
        f"xoxb-{LETTERS}",
        f"AKIA{LETTERS[:16].upper()}",
        f"eyJ{LETTERS}.{LETTERS}.{LETTERS}",
        "0123abcd" * 5,
        "Zx8Qw3Er7Ty1Ui9OpAs5DfGh",
    ],
)
@pytest.mark.parametrize("source", ['Client("$")', "x = 1  # $", "$"])
def test_a_value_is_masked_for_its_shape(source, value):
    assert masked(source.replace("$", value)) == source.replace("$", "***")


@pytest.mark.parametrize(
    "source",
    [
        "token = tokens[0]",
        'pad_token = "<pad>"',
        'tokenizer.eos_token = "<|end_of_the_whole_text|>"',
        'key = "image"',
        'LABEL_KEY = "input_ids"',
        'key = "model.layers.10.self_attn.q_proj.weight"',
        'if token == "[CLS]":',
        'query, key, value = batch["query"], batch["key"], batch["value"]',
        'model = Wav2Vec2ForSequenceClassification.from_pretrained("facebook/wav2vec2-base-960h")',
        'api_key = os.environ["API_KEY"]',
        "login(token=args.token, password=password)",
        'url = f"https://{user}:{password}@host.invalid/?token={token}"',
        'name = "task-specific-adapter-for-the-last-layer"',
        'forward_pass = "first"',
        "# Basic transformer block; the key: one for each token",
        "pi = 3.14159265358979323846264338327950288",
        'hf_hub_download_with_retries("gpt2")',
    ],
)
def test_ordinary_code_stays(source):
    assert masked(source) == source

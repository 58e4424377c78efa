"""Every secret here is made up, and holds the word MADEUP."""

import json
import pprint
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.findings import gin_flag
from mtflms.redaction import MASK, Redactor
from tests.work import lines_run

SECRET_NAMES = """token hf_token HF_TOKEN auth-token accessToken use_auth_token HUGGING_FACE_HUB_TOKEN GITHUB_TOKEN_2
    hf_token_read password db.passwd PGPASSWORD MYSQL_PWD smtp_pass passphrase client_secret SECRET_KEY_BASE api_key
    apikey X-Api-Key WANDB_API_KEY AWS_SECRET_ACCESS_KEY AccountKey private_key mailer_key key credentials auth
    github_pat wandb.login.key""".split()  # noqa: SIM905
ORDINARY_NAMES = """tokens_per_batch tokenizer max_tokens pad_token eos_token_id d_kv key_dim num_key_value_heads author
    tokens_per_microbatch_per_replica token_type_ids decoder_start_token loss_per_token password_file token_path
    api_key_env forward_pass bypass keys keyword signature_name secretary TOKENIZERS_PARALLELISM""".split()  # noqa: SIM905
FORMS = [
    "--{}={}",
    "--{} {}",
    "-{} '{} and more'",
    "env {}={} python",
    'export {}="{} \\" MADEUP"',
    "scope/job.{} = '{}'",
    "job.{} = \\\n    '{}'",
    "job.{} = \\\n    ('{} '\n     'MADEUP)')",
    "job.{} = '{}' \\\n  'MADEUP'",
    'job.{} = """{}\nMADEUP\n"""',
    "job:\n  {} = [  # it's long\n'{}',\n{{'a': 'MADEUP'}}]",
    '{{"{}": "{}", "b": 1}}',
    '{{"{}":\n  "{}"}}',
    '"{{\\"{}\\": \\"{}\\\\\\"MADEUP\\"}}"',
    "os.environ['{}'] = '{}'",
    "Namespace({}='{}', b=1)",
    "['--{}', '{}']",
    "'--{}={} MADEUP'",
    "{}: {} MADEUP",
    "a:\n  {}: |\n    {}\n    MADEUP",
    "https://example.org/a?b=1&{}={}&c=2",
    "lr=1,{}={},depth=2",
]


def redacted(text):
    return Redactor().text(text)


@pytest.mark.parametrize("form", FORMS)
def test_a_value_is_masked_under_a_secret_name_and_under_no_other(form):
    for name in SECRET_NAMES:
        text = redacted(form.format(name, "MADEUP1x") + "\nsteps = 7")
        assert "MADEUP" not in text
        assert name in text
        assert text.endswith("\nsteps = 7")
        assert redacted(text) == text
    for name in ORDINARY_NAMES:
        assert redacted(form.format(name, "Plain12x")) == form.format(name, "Plain12x")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://user:MADEUP@db/x", "postgres://*@db/x"),
        ("redis://:MADEUP@db:1", "redis://*@db:1"),
        ("https://MADEUP@example.org/a@b", "https://*@example.org/a@b"),
        ("amqp://me:MADE/UP@x#y@host/q", "amqp://*@host/q"),
        ("ftp://me:MADE@U/P@host/q", "ftp://*@host/q"),
        ("--proxy=me:MADEUP@host:80", "--proxy=me:*@host:80"),
        ("'https://b/o?X-Amz-Date=1&X-Amz-Signature=MADEUP'", "'https://b/o?X-Amz-Date=1&X-Amz-Signature=*'"),
        ("https://b/o?sv=1&sig=MADEUP%3D&sp=r failed", "https://b/o?sv=1&sig=*&sp=r failed"),
        ("https://b/o?key=madeup", "https://b/o?key=*"),
        ("https://hooks.slack.com/services/T0/B0/MADEUP", "https://hooks.slack.com/services/*"),
        ("Authorization: Basic MADEUP==\nHost: a", "Authorization: Basic *\nHost: a"),
        ("-H 'Authorization: Custom MADEUP' url", "-H 'Authorization: *' url"),
        ("[('Authorization', 'Basic MADEUP'), ('token', 'a')]", "[('Authorization', '*'), ('token', 'a')]"),
        ("Cookie: a=MADEUP; b=MADEUP", "Cookie: *"),
        ("sent Bearer MADEUP.1 twice", "sent Bearer * twice"),
        ("Server=a;Password=MADEUP;Port=1", "Server=a;Password=*;Port=1"),
        ('{"password": 1234, "auth": ["a", "MADEUP"]}', '{"password": "*", "auth": "*"}'),
        ("password='MADEUP cut sh", "password='*"),
        ("a\n-----BEGIN RSA PRIVATE KEY-----\nMADEUP\n-----END R", "a\n-----BEGIN RSA PRIVATE KEY-----*-----END R"),
        ("A = 'MADEUP'\nB = %A\nC = 'c'\ndb.password = %B", "A = '*'\nB = %A\nC = 'c'\ndb.password = %B"),
        ("s/A = 'MADEUP'\ndb.options = {'token': %s/A}", "s/A = '*'\ndb.options = {'token': %s/A}"),
    ],
)
def test_the_rest_of_the_text_stays(text, expected):
    expected = expected.replace("*", MASK)
    assert redacted(text) == redacted(expected) == expected


@pytest.mark.parametrize(
    "start", ["hf_", "ghp_", "github_pat_", "glpat-", "sk-proj-", "xoxb-", "AKIA", "AIza", "ya29."]
)
def test_a_token_is_known_by_its_shape(start):
    assert redacted(f"--note={start}{'MADEUP' * 6} x") == f"--note={MASK} x"


@pytest.mark.parametrize(
    "text",
    [
        "use_auth_token=True token=None password='' '--password=' --token --next",
        "feature_key='targets' group_key=12 sort_key = 'eval/loss_1' language_token='<de>' token=[CLS]",
        "embedding/token:0 attention/key:0 KeyError: 'key' hf_hub_download sk-learn-is-not-a-token-at-all",
        "Key decoder/block_000/layer_000/q not found in checkpoint",
        "All attempts to get a Google authentication bearer token failed, returning an empty token.",
        "grpc://10.0.0.1:8470/job@a hf://datasets/a/b@main gs://bucket/a?generation=1 git@example.org:a/b",
        "--revision 0123456789abcdef0123456789abcdef01234567 --token $HF_TOKEN",
        "if token == 3: password = %PASSWORD",
    ],
)
def test_ordinary_text_is_left_as_it_is(text):
    assert redacted(text) == text


def test_a_learned_value_is_masked_with_no_name_beside_it():
    redactor = Redactor()
    redactor.learn_argv(["train.py", "--password", "MADEUP 1", "--db=db://me:MADEUP%402@db", "--gin_param=A='MADEUP3'"])
    redactor.learn("db.password = %A\ndb.auth = ('me', 'MADEUP\\'4')")
    redactor.learn_environment({"HF_TOKEN": "MADEUP5", "PWD": "/", "USE_AUTH": "disabled", "HOME": "Plain12x"})
    text = "MADEUP 1, MADEUP@2, /a/MADEUP3/b, MADEUP'4, MADEUP5; disabled Plain12x train.py"
    assert redactor.text(text) == "*, *, /a/*/b, *, *; disabled Plain12x train.py".replace("*", MASK)
    assert redacted(text) == text


def test_a_secret_is_learned_from_a_string_that_gin_printed_in_pieces():
    text = "job.header = " + pprint.pformat("Authorization: Bearer " + "MADEUP1" * 12)
    redactor = Redactor()
    redactor.learn(text)
    assert "\n" in text
    assert "MADEUP" not in redactor.text(text)


passwords = st.text(st.sampled_from([*"aZ9 '\"\\/@:;,&=#%$()[]{}<>-é"]), max_size=6).map(lambda x: f"MADE{x}MADEUP")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(passwords)
def test_a_password_of_any_characters_is_masked_whole(password):
    argv = ["a.py", f"--token={password}", "--password", password, f"--gin_param=db.secret={password!r}", "--steps=1"]
    masked = Redactor().argv(argv)
    assert masked[:4] == ["a.py", f"--token={MASK}", "--password", MASK]
    assert "MADE" not in Redactor().argv([f"PASSWORD=a,b={password}"])[0]
    assert masked[5] == "--steps=1"
    document = json.dumps({"db": {"password": password}, "steps": 1})
    assert json.loads(redacted(document)) == {"db": {"password": MASK}, "steps": 1}
    texts = (masked[4], f"password = {password!r}", gin_flag("db.password", password), json.dumps(document))
    assert not [text for text in (*texts, repr(argv[:4]), shlex.join(argv[:4])) if "MADE" in redacted(text)]


pieces = st.sampled_from([*"=:'\"\\[](){}%@ \n#,&?-", "token", "password", "://", "a", "Bearer ", MASK, "--"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(pieces, max_size=12).map("".join))
def test_any_text_is_either_unchanged_or_has_a_mask(text):
    for masked in (redacted(text), *Redactor().argv([text])):
        assert masked == text or MASK in masked


@pytest.mark.parametrize("line", ["token=[", "token='a' ", "a{0}_token = 'MADEUP{0}'\n", "m{0} = %m{1}\n"])
def test_ten_times_the_text_takes_ten_times_the_work(line):
    def work(count):
        text = "token = %m0\n" + "".join(line.format(number, number + 1) for number in range(count))
        redactor = Redactor()
        redactor.learn(text)
        redactor.text(text)

    work(1)
    assert lines_run(work, 1200) < 12 * lines_run(work, 120)

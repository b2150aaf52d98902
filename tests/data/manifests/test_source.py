"""A manifest in any encoding is read rightly or refused."""

# ruff: noqa: RUF001

from dataclasses import dataclass

import pytest

from sapwood.data import ManifestError, read_csv

RUSSIAN = ["Привет, как дела", "Сегодня хорошая погода", "Он пошёл в магазин за хлебом"]
JAPANESE = ["はい、そうです", "今日は天気がいいですね", "駅まで歩いて行きます"]
SENTENCES = {
    "cp1250": ["Zażółć gęślą jaźń", "Dzień dobry państwu", "Łódź jest dużym miastem"],
    "cp1251": RUSSIAN,
    "cp1252": ["São Paulo é uma cidade grande", "Não há pão na mesa", "A lição começa às três"],
    "cp1253": ["Καλημέρα σας", "Ο καιρός είναι καλός σήμερα", "Πηγαίνω στο σχολείο"],
    "cp1254": ["Bugün hava çok güzel", "Yarın okula gideceğim", "Kapıyı açık bırakmış"],
    "cp1255": ["בוקר טוב לכולם", "הילד הולך לבית הספר"],
    "cp1256": ["الطقس جميل اليوم", "ذهب الولد إلى المدرسة"],
    "cp866": RUSSIAN,
    "koi8_r": RUSSIAN,
    "gbk": ["今天天气很好", "我们去公园散步吧", "他正在学习机器学习"],
    "big5": ["今天天氣很好", "我們去公園散步吧", "他正在學習機器學習"],
    "euc_kr": ["오늘 날씨가 좋습니다", "그는 학교에 갔다", "우리는 내일 만납니다"],
    "shift_jis": JAPANESE,
    "euc_jp": JAPANESE,
}


@dataclass
class Utterance:
    text: str


def manifest(texts):
    return "path\ttext\n" + "".join(f"{number}.wav\t{text}\n" for number, text in enumerate(texts))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "speech.tsv").write_bytes(content)
        return [row.text for row in read_csv(tmp_path / "speech.tsv", Utterance, **options)]

    return read


def assert_needs_encoding(read, texts, encoding, line):
    content = manifest(texts).encode(encoding)
    with pytest.raises(ManifestError, match=f"line {line}: .* code page is unclear; pass the file's encoding="):
        read(content)
    assert read(content, encoding=encoding) == texts


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_code_page_is_detected(read, encoding):
    texts = SENTENCES[encoding] * 10
    assert read(manifest(texts).encode(encoding)) == texts


@pytest.mark.parametrize("text", ["£12", "12 °C", "5 µm ± 1", "it\u2019s", "Größe", "café", "el señor", "São Paulo"])
def test_a_few_western_characters_are_read(read, text):
    assert read(manifest(["plain", text]).encode("cp1252")) == ["plain", text]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Да", "cp1251"), ("猫 狗", "gbk"), ("čaj", "cp1250"), ("Ağrı", "cp1254"), ("à", "cp1252")]
)
def test_too_little_text_to_tell_is_refused(read, text, encoding):
    assert_needs_encoding(read, ["plain", text], encoding, line=3)


def test_a_close_call_is_refused(read):
    """Windows-1250 differs from this code page in a few letters only."""
    texts = ["użyj podstawy scalania głównego nurtu i gałęzi jako bieżącej podstawy"]
    assert_needs_encoding(read, texts, "iso8859_2", line=2)


@pytest.mark.parametrize(("text", "encoding"), [("собака", "cp1251"), ("สวัสดี", "cp874"), ("吉他", "gbk")])
def test_a_few_words_among_english_are_not_garbled(read, text, encoding):
    texts = ["the man is playing the guitar in the street"] * 200 + [text]
    assert_needs_encoding(read, texts, encoding, line=202)


@pytest.mark.parametrize("texts", [["café naïve"], ["café naïve"] * 500, RUSSIAN, JAPANESE * 20])
def test_a_stray_byte_in_utf8_is_named(read, texts):
    with pytest.raises(ManifestError, match=f"line {len(texts) + 2}: byte 0x92 is not valid utf-8.*encoding="):
        read(manifest(texts).encode() + b"x.wav\tit\x92s\n")


def test_a_line_of_utf8_after_a_code_page_is_refused(read):
    with pytest.raises(ManifestError, match="line 2: byte 0xe3 is not valid utf-8"):
        read(manifest(SENTENCES["cp1252"] * 10).encode("cp1252") + "x.wav\tcafé\n".encode())

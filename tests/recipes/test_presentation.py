import html
import json
import math
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from regraft.evaluation.summary import summarise
from regraft.mixers.registry import parse_mixer
from regraft.perf.goal import Goal
from regraft.report.documents import escape_markdown, render_card, render_page
from regraft.report.frontier import frontier_plot
from regraft.report.layout import HeadMixer, MixerGrid
from regraft.report.overview import ledger
from regraft.report.plots import kl_by_position
from regraft.report.record import Report, StepReport
from regraft.report.teacher import Licence
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.recipes.sample_report import (
    FULL,
    GDN,
    LAYERS,
    SPLIT_LAYERS,
    sample_long_suite,
    sample_quality,
    sample_report,
    sample_step,
    split,
    suite_of,
    window,
)

MARKUP = (
    '</p></div><script>document.title = "ran"</script><img src=x> <b>bold</b> &amp; {{ 7 * 7 }} $\\frac$\n'
    "````\n# title\n| a | b |\n[link](page.html) **strong** `code` " + "unbroken" * 40
)
WIDTHS = (320, 700, 1200)
COMMONMARK = MarkdownIt("commonmark").enable(["table", "strikethrough"])
UNTESTED = "fits inside the windows, so it tests nothing"

# A headless window cannot be as narrow as a phone, and a frame can.
INSPECTION = """<script>
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    all("details").forEach(each => each.open = true);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      intruders: all("script, img, a, .reply *, .exchange h3 *, .answers span *, .notes li *, pre *").length,
      texts: [".long h3", ".answers span", ".long .reply", "#replies h3",
        "#replies .reply", ".notes li", "#command pre"]
        .map(selector => page.querySelector(selector).textContent),
      clipped: all(".layers i").filter(each => each.scrollWidth > each.clientWidth).length,
      plots: all("svg").filter(each => each.checkVisibility()).length,
    };
  });
  document.body.textContent = JSON.stringify(found);
};
</script>"""


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    mixer, folder = {"type": "attention", "window_size": 16, "sink_tokens": 4}, tmp_path_factory.mktemp("hybrid")
    architecture = open_model(tiny_llama).apply(per_layer([mixer, None, mixer, None])).architecture
    (folder / "config.json").write_text(json.dumps(architecture.to_config()))
    return folder


@pytest.fixture(scope="module")
def written(folder):
    return render_page(sample_report(), folder), card_of(sample_report(), folder)


@pytest.fixture(scope="module")
def marked_up():
    return report_with_text(MARKUP)


def report_with_text(text):
    """With `text` wherever a user or a model can put one, and as many KV heads as an 8B model has."""
    quality = sample_quality(prompt=text, reply=text) | {"long_suite": sample_long_suite()}
    quality["likelihood"]["text"] = quality["long_context"]["text"] = text
    for reply in quality["long_suite"]["replies"]:
        reply |= {"question": text, "answers": [text], "reply": text, "teacher_reply": text}
    texts = dict.fromkeys(("teacher", "recipe", "command", "hardware", "device", "reuse_command"), text)
    layers = [split({"0": FULL, "1..5": window(512, 5632), "6": GDN, "7": window(128)})] * 32
    return sample_report(**texts, notes=[text], quality=quality, layers=layers)


def card_of(report, folder):
    return render_card(report, folder, Licence({"license": report.recipe, "license_link": report.recipe}))


def as_read(report, folder):
    """The words of the page and of the card, less the brackets that only the card needs."""
    rendered = render_page(report, folder).partition("<body>")[2], COMMONMARK.render(card_of(report, folder))
    return [re.sub("[()]", "", words(each)) for each in rendered]


@pytest.fixture(scope="module")
def in_chromium(marked_up, folder, tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    folder, page = tmp_path_factory.mktemp("chromium"), html.escape(render_page(marked_up, folder))
    frames = "".join(f'<iframe width="{width}" srcdoc="{page}"></iframe>' for width in WIDTHS)
    (folder / "frames.html").write_text(f'<meta charset="utf-8">{INSPECTION}{frames}', encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags, "--dump-dom", (folder / "frames.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return dict(zip(WIDTHS, json.loads(html.unescape(re.search("<body>(.*)</body>", dom)[1])), strict=True))


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def sections(page):
    return {name: words(body) for name, body in re.findall(r'<section id="([\w-]+)">(.*?)</section>', page, re.DOTALL)}


def test_markup_stays_text_in_chromium(in_chromium):
    assert in_chromium[1200]["texts"] == [MARKUP] * 7
    assert in_chromium[1200]["intruders"] == 0


@pytest.mark.parametrize("width", WIDTHS)
def test_the_page_shows_each_plot_once_and_never_scrolls_sideways(in_chromium, width):
    assert in_chromium[width]["overflow"] == 0
    assert in_chromium[width]["plots"] == 6
    assert in_chromium[width]["clipped"] == 0


def test_the_page_needs_nothing_outside_itself(written):
    page, _ = written
    targets = re.findall(r'(?:href="|src="|url\()([^")]*)', page)
    ids = re.findall(r' id="([^"]*)"', page)
    assert targets and set(targets) <= {f"#{each}" for each in ids}
    assert len(ids) == len(set(ids)) and "<script" not in page


@pytest.mark.parametrize(
    "figures",
    [
        "200.0 160.0–250.0 80.0 64.0–100.0",
        "2.50× the teacher’s speed, timed at batch 8 and 8,000 tokens",
        "timed at batch 8 and 8,000 tokens, in bfloat16",
        "speed-up, timed 2.50× speed-up, predicted 2.30× KV cache of 8,000 tokens 42 MB 25% 168 MB",
        "512 tokens of chats.jsonl, up to position 512",
        "perplexity 12.50 11.25–13.75 12.00 10.80–13.20 KL from the teacher 0.030 0.027–0.033",
        "KL from the teacher 0.060 0.054–0.066 KL at 0–128 0.0076",
        "8,000 tokens ○◐ 25% 5%–70% ●● 100% 51%–100%",
        "right, of 20 questions 75% 53%–89% 100% 84%–100%",
        "7, 15, 23, 31, 39, 47, 55, 63, 71, 79",
        "regraft retrofit acme/Teacher-70B out --speedup 2.2",
    ],
)
def test_the_page_and_the_card_give_the_same_figures(written, figures):
    page, card = written
    assert figures in re.sub("[()]", "", words(page))
    assert figures in re.sub("[()]", "", words(COMMONMARK.render(card)))


def test_the_page_shows_every_layer_and_candidate(written):
    page, shown = written[0], sections(written[0])
    assert re.findall(r'<li>\d+<i [^>]*title="([^"]*)"', page) == [spec.label for spec in LAYERS]
    assert (
        "frontier 1 1.40× 43% 0.010 0.020 uniform 2.25× 27% 0.150 0.300 mix of 3 chosen 2.30× 26% 0.040 0.080 "
        "after training 2.30× 26% 0.020 0.030 frontier 2 3.60× 17% 0.300 0.600"
    ) in shown["frontier"]
    assert "Estimated KL 15% 4.00× 0.500 20% 3.00× 0.120" in shown["frontier"]
    assert "0.080 → 0.050 61,440 2.0 min" in shown["cost"]


def test_the_long_context_suite_is_in_the_page_the_card_and_the_summary(folder):
    report = sample_report(steps=[], quality={"long_suite": sample_long_suite()})
    page, card = as_read(report, folder)
    for figures in (
        "7 lost, 0 gained",
        "KL on code 1,000 0.012 KL on code's key tokens 20 0.250",
        "0.012 nats a token at the end of real texts of 8,000 tokens; 95% interval 0.012–0.012; 0.250 on the tokens",
        "Plain facts 12 92%",
        "– 0 lost, 0 gained",
    ):
        assert figures in page and figures in card
    assert "Recall was measured up to 8,000 tokens" in card
    rows = "hybrid 12% 92% 7 0 92%", "8-bit cache 50% 100% 0 0 100%", "4-bit cache 28% 92% 7 0", "teacher 100% 100%"
    assert all(row in " ".join(text.split()) for row in rows for text in (page, card, str(report)))
    assert "Plain facts (12)" not in str(report)


def test_every_metric_that_eval_prints_is_in_the_page_and_the_card(folder):
    quality = sample_quality() | {"long_suite": sample_long_suite()}
    quality["lm_eval"] = {"hellaswag": {"acc_norm": {"value": 0.4321, "low": None, "high": None}}}
    report = sample_report(steps=[], quality=quality)
    rows = re.findall(r"^ +(\S.*?)  +(\S+)", summarise(quality).split("\n\n")[2].partition("\n")[2], re.MULTILINE)
    assert len(rows) > 40 and ("acc_norm", "0.4321") in rows
    for text in as_read(report, folder):
        assert [row for row in rows if re.sub("[()]", "", " ".join(row)) not in text] == []
    assert re.search("acc_norm +0.4321", str(report))


def test_all_three_lead_with_the_longest_length_alone(folder):
    report = sample_report(quality=sample_quality() | {"long_suite": sample_long_suite()})
    assert round(report.quality["long_suite"]["kept"]["value"], 2) == 0.93  # with the short contexts
    page, card = as_read(report, folder)
    for text in (page.partition("as a hybrid ")[2], card.partition("as a hybrid ")[2], str(report)):
        assert text.startswith("At 8,000 tokens the hybrid loses 7 answers and gains 0 in 84 questions, and 92% of its")


def test_all_three_say_first_that_a_hybrid_has_lost_its_answers(folder):
    report = sample_report(steps=[], quality={"long_suite": suite_of([(1, 1)] * 5 + [(0, 1)] * 20)})
    page, card = (text.partition("as a hybrid ")[2] for text in as_read(report, folder))
    assert all(text.startswith("The hybrid has lost its teacher’s answers.") for text in (page, card, str(report)))


def test_the_card_says_that_image_tokens_were_not_measured(folder):
    cards = [card_of(sample_report(steps=[], quality={}, has_vision_tower=has), folder) for has in (True, False)]
    assert ["Image tokens" in card for card in cards] == [True, False]


def test_long_replies_stand_side_by_side(folder):
    report = sample_report(steps=[], quality={"long_suite": suite_of([(1, 1)] * 8 + [(0, 1)])})
    page, card = as_read(report, folder)
    assert "lost Plain facts, at 8,000 tokens Question 8? Answer: yes Hybrid wrong no Teacher right yes" in page
    assert "lost at 8,000 tokens Question 8? yes no wrong yes right" in re.sub(" +", " ", card)
    assert all("1 of the 1 that lost an answer, then 5 of the 8 marked alike" in text for text in (page, card))
    assert "> Question 8?\n  answer:   yes\n  teacher:  yes\n  hybrid:   no" in str(report)


@pytest.mark.parametrize(
    ("part", "in_page", "in_card", "in_summary"),
    [
        (lambda quality: {}, 0, 0, 0),
        (lambda quality: quality["likelihood"], 3, 3, 3),
        (lambda quality: quality["long_context"], 3, 3, 3),
        (lambda quality: quality["generation"], 4, 4, 3),
        (lambda quality: quality["recall"]["pass_key"]["by_length"][0], 1, 1, 1),
    ],
)
def test_each_figure_inside_the_windows_says_so(folder, part, in_page, in_card, in_summary):
    part(quality := sample_quality())["inside_windows"] = True
    report = sample_report(steps=[], quality=quality | {"smallest_window": 2100})
    assert [text.count(UNTESTED) for text in as_read(report, folder)] == [in_page, in_card]
    assert str(report).count(" †") == in_summary and ("† This tests nothing" in str(report)) == bool(in_summary)


def test_a_length_of_the_suite_or_a_band_of_positions_inside_the_windows_says_so(folder):
    quality = sample_quality() | {"long_suite": sample_long_suite(), "smallest_window": 2100}
    quality["long_suite"]["by_length"][0]["inside_windows"] = True
    quality["long_context"]["by_position"][0]["inside_windows"] = True
    report = sample_report(steps=[], quality=quality)
    for text in as_read(report, folder):
        assert f"All tasks 24 {UNTESTED}" in text and f"All tasks 84 {UNTESTED}" not in text
        assert f"KL at 0–128 {UNTESTED}" in text and "a text of up to 2,100 tokens" in text
    assert re.search(r"At 2,048 tokens: .* †", str(report))
    assert "Hollow points" in kl_by_position(report).caption


def test_a_kl_that_tests_nothing_is_the_headline_only_if_there_is_no_other(folder):
    quality = sample_quality()
    quality["long_context"]["inside_windows"] = True
    assert "teacher 0.030 nats a token on chats.jsonl" in as_read(sample_report(steps=[], quality=quality), folder)[0]
    del quality["likelihood"]
    assert f"0.054–0.066; {UNTESTED}" in as_read(sample_report(steps=[], quality=quality), folder)[0]


def test_a_speed_has_the_batch_and_context_that_it_is_for(folder):
    report = sample_report(steps=[], quality={}, device="an H100")
    report.speed |= {"batch": 2, "context": 4000}
    for text in (*as_read(report, folder), str(report)):
        assert "2.50×" in text and "timed at batch 2 and 4,000 tokens" in text
    report.speed = None
    for text in (*as_read(report, folder), str(report)):
        assert "2.30×" in text and "predicted and not timed, at batch 8 and 8,000 tokens, on an H100" in text


def test_split_layers_are_drawn_and_counted_by_kv_head(folder):
    report = sample_report(layers=SPLIT_LAYERS, steps=[sample_step(SPLIT_LAYERS)], quality={})
    page, card = as_read(report, folder)
    assert "0 ALL 1.0k 1.0k 1 1.0k 1.0k 1.0k 2 68 gdn 68 3 ALL ALL ALL 4 260 1.0k 68 5 ALL" in page
    assert "24 × full attention 36 × 1,028 tokens 6 × 260 tokens 18 × 68 tokens 6 × gdn" in page
    assert "1,028 tokens 36 0, 1, 4..6," in card and "head 1 1.0k 1.0k gdn ALL 1.0k 1.0k" in card
    sentence = "in 24 of its 90 KV heads, and has 60 with windows of 68–1,028 tokens and 6 with gdn."
    assert sentence in page and sentence in card
    report.layer_map = "a line for each of many windows\n" * 30
    assert sentence in str(report) and "many windows" not in str(report)


def test_a_compressed_cache_is_drawn_by_each_heads_share_of_the_bytes(folder):
    def layer(*counts, bits=6):
        heads = [{"kept": [count] * 3, "key_bits": bits, "value_bits": 3} for count in counts]
        return parse_mixer({"type": "attention", "heads": 2, "head_size": 64, "cache": {"heads": heads}})

    layers = [layer(0, 128), layer(32, 32, bits=4)]
    for text in as_read(sample_report(layers=layers, steps=[], quality={}), folder):
        assert "4 KV heads has a KV cache compressed to 2–32% keys of 4–6 bits and values of 3." in text
        assert "of full attention’s bytes at 8,000 tokens" in text and "what a window holds" not in text
    page, card = as_read(sample_report(layers=[*layers, FULL], steps=[], quality={}), folder)
    assert "0 2% 32% 1 8% 8% 2 ALL ALL 2 × full attention 1 × compressed to 32% 2 × compressed to 8%" in page
    assert "in 2 of its 6 KV heads, and has 4 with a KV cache compressed" in card and "head 1 32% 8% ALL" in card


def test_a_stock_classs_other_layers_are_not_counted_among_the_kv_heads():
    other = HeadMixer(label="recurrent", cached_tokens=0, is_untouched=True)
    heads = [HeadMixer(label="attention", cached_tokens=None), HeadMixer(label="window 64", cached_tokens=64)]
    sentence = MixerGrid([[other], heads, [other]]).sentence
    assert "1 of its 2 KV heads" in sentence and sentence.endswith("no full attention (0, 2) are unchanged.")


def test_a_window_is_known_by_its_fields_whatever_its_label(folder):
    supernet = parse_mixer(
        {"type": "stochastic", "main_mixer_name": "a", "mixers": {"a": window(60).model_dump(), "b": GDN.model_dump()}}
    )
    logit = window(512, sink_tokens=0, sink_logit=True)
    page, card = as_read(sample_report(layers=[logit, FULL, logit, supernet], steps=[], quality={}), folder)
    assert "0 512 1 ALL 2 512 3 64" in page
    assert all("in 1 of its 4 layers, and has 3 with windows of 64–512 tokens." in text for text in (page, card))


def test_a_search_by_an_earlier_release_is_drawn_without_its_layouts(folder):
    stored = sample_report(layer_map="a line\n" * 30, quality={}).to_json()
    del stored["mixers"]
    for candidate in stored["steps"][0]["search"]["candidates"]:
        del candidate["cached_tokens"]
    earlier = Report.model_validate(stored)
    assert earlier.layer_map in str(earlier)
    shown = sections(render_page(sample_report(steps=earlier.steps, quality={}), folder))
    assert "mix of 3 chosen 2.30×" in shown["frontier"] and "The auto search" in shown["scores"]


def test_dozens_of_windows_take_a_few_colours_that_darken_with_their_size(folder):
    layers = [window(128, kept) for kept in range(128, 7000, 128)] + [FULL]
    page = render_page(sample_report(layers=layers, steps=[], quality={}), folder)
    lightness = [sum(bytes.fromhex(fill)) for fill in re.findall(r'<li>\d+<i style="background:#(\w+)', page)]
    assert len(lightness) == 55 and len(set(lightness)) == 6
    assert lightness == sorted(lightness, reverse=True) and lightness[-1] < lightness[-2] / 2


def test_kl_is_drawn_on_a_logarithmic_axis_even_where_it_is_zero():
    report = sample_report()
    report.quality["long_context"]["by_position"][0]["kl"] = {"value": 0.0, "low": 0.0, "high": 0.0}
    for plot in (frontier_plot(report), kl_by_position(report)):
        heights = {text.text: text.get("y") for text in ElementTree.fromstring(plot.svg).findall(".//{*}text")}
        steps = np.diff([float(heights[tick]) for tick in ("0.1", "0.01", "0.001", "0.0001", "≤1e-5")])
        assert steps[0] > 0 and np.allclose(steps, steps[0], atol=0.01)


def test_a_bound_on_kl_and_a_run_that_went_on_from_another_are_shown(folder):
    distilled = StepReport(training=sample_step().training, discarded=True)
    commands = "regraft retrofit acme/Teacher-70B first --max-kl 0.05\nregraft distill first second"
    reuse = "regraft retrofit acme/Teacher-70B third --cache 0.1"
    fields = {"goal": Goal(max_kl=0.05), "earlier_steps": 1, "command": commands, "reuse_command": reuse}
    report = sample_report(steps=[sample_step(), distilled], quality={}, **fields)
    page, card = as_read(report, folder)
    for text in (page, card):
        assert "a KL of at most 0.05 at 8,000 tokens" in text and "went on training" in text and reuse in text
    assert "goal: at most 0.05" in page and reuse in str(report)
    assert "Step 1: distill, in an earlier run" in page and "Step 2: distill 70 of 80 mixers; discarded" in page


def test_the_stages_add_up_to_the_whole():
    report = sample_report(steps=[sample_step(), sample_step()])
    assert sum(entry.tokens for entry in ledger(report)) == report.trained_tokens
    assert sum(entry.seconds for entry in ledger(report)) == report.seconds


def test_what_was_not_done_is_left_out(folder):
    bare = sample_report(steps=[StepReport()], quality={}, notes=[], generated_tokens=0)
    assert list(sections(render_page(bare, folder))) == ["layers", "serving", "figures", "context", "cost", "command"]
    assert "loses first, was not measured" in card_of(bare, folder)


def test_steps_that_only_search_only_train_or_went_wrong_are_each_shown(folder):
    searched, trained, failed = sample_step(), sample_step(), sample_step()
    searched.training = searched.trained_score = None
    searched.search.layer_scores = [None] * len(LAYERS)
    trained.search, trained.checkpoint, trained.training.stages = None, "steps/2-70-of-80", trained.training.stages[:1]
    failed.discarded, failed.trained_score.kl, failed.training.stages = True, math.nan, failed.training.stages[2:]
    failed.search.layer_scores[:5] = [math.nan, math.inf, -0.1, 0.0, None]
    failed.search.candidates[1].kl = math.inf
    failed.training.stages[0].skipped_steps, failed.training.stages[0].held_out = 3, None

    shown = sections(render_page(sample_report(steps=[searched, trained, failed], quality={}), folder))
    assert re.findall(r"Step (\d)", shown["frontier"]) == ["1", "3"]
    assert re.findall(r"Step (\d)", shown["scores"]) == re.findall(r"Step (\d)", shown["training"]) == ["3"]
    assert "trained, then discarded 2.30× 26% nan" in shown["frontier"]
    assert "3 of 24 steps skipped; discarded" in shown["cost"] and "steps/2-70-of-80" in shown["cost"]


def test_the_frontier_is_the_same_whatever_the_callers_settings():
    report = Report.model_validate_json(sample_report().model_dump_json())
    with matplotlib.rc_context({"svg.fonttype": "path", "font.size": 30}):
        svg = frontier_plot(report).svg
        assert matplotlib.rcParams["font.size"] == 30
    assert svg == frontier_plot(report).svg
    labels = {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}
    assert {"Estimated frontier", "Candidate", "Uniform baseline", "Chosen", "After training"} <= labels


def test_markup_stays_text_in_the_card(folder, marked_up):
    def outline(report):
        tokens = COMMONMARK.parse(ModelCard(card_of(report, folder)).text)
        return [each.type for token in tokens for each in token.children or [token]], tokens

    found, tokens = outline(marked_up)
    assert found == outline(report_with_text("plain"))[0]
    assert [token.content for token in tokens if token.type == "fence"].count(f"{MARKUP}\n") == 4


@given(st.text("\\`*_[]()<>&|~$#!-+=.:;1a \n", min_size=1).filter(str.strip))
@example("12. item")
@example("- item")
@example("---")
def test_escaped_text_reads_as_it_was_written(text):
    *outer, inline = COMMONMARK.parse(f"- {escape_markdown(text)}")[:4]
    assert [token.type for token in outer] == ["bullet_list_open", "list_item_open", "paragraph_open"]
    assert [(token.type, token.content) for token in inline.children] == [("text", " ".join(text.split()))]


def test_control_characters_are_spelled_out(folder):
    report = sample_report(steps=[], quality={}, notes=["red\x1b[31m \u202edesrever"])
    for text in (*as_read(report, folder), str(report)):
        assert r"red\x1b[31m \u202edesrever" in text

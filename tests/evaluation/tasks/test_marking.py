"""Each case is a reply, the answers that it is right for, and those that it is wrong for."""

import pytest

from regraft.evaluation.tasks import same_reply
from regraft.evaluation.tasks.marking import Reference, markers


def is_right(reply, answer, question="?", match="auto"):
    return markers([Reference(question, [answer])], match)[0](reply)


def mistakes(reply, right, wrong, question="?"):
    """Answers have | between them."""
    missed = [answer for answer in right.split("|") if answer and not is_right(reply, answer, question)]
    return missed + [f"not {answer}" for answer in wrong.split("|") if answer and is_right(reply, answer, question)]


NUMBERS = [
    ("The balance is -$40.", "-40|-$40|$-40|−40", "40|$40|-€40"),
    ("The balance is $40.", "40|$40|40 dollars|USD 40|40.00", "-$40|-40|€40|400"),
    ("It is −3 °C", "-3|-3 degrees Celsius|minus three", "3|-3 °F"),
    ("It fell to –7.", "-7", "7"),
    ("negative five", "-5", "5"),
    ("It was 12 degrees below zero", "-12", "12"),
    ("($1,200)", "-1200", "1200"),
    ("- 40 apples", "40", "-40"),
    ("They won 23–16.", "23-16|23", "-16|16-23|2316"),
    ("COVID-19", "covid 19|COVID19", "-19"),
    ("17 and 7.5 and -7 and 7:30 and 7,000", "7000|7.50", "7|70"),
    ("$1,250.50", "1250.5|1.250,50|1 250.50", "1250|250.5|1.25"),
    ("Es sind 1.234 Einwohner.", "1234|1.234", "234|1,5"),
    ("It is 1.234", "1.234", "1234"),
    ("Il y en a 1 234 567", "1234567|1,234,567", "234"),
    ("3,5", "3.5", "35|3"),
    ("CHF 1'000", "1000", "1"),
    ("₹1,00,000", "100000|1 lakh", "100"),
    ("About .5", "0.5|1/2|50%", "5"),
    ("It rose 50%.", "50|50 percent|0.5|50 per cent", "5%|0.5%|$50|50 percentage points"),
    ("It is 5 km away.", "5|5km|5 kilometres|5000 m", "5 m|5 miles|5 kg|5000|5 km/h"),
    ("5", "5 km|$5|5 goals", "5 May|5 million|15"),
    ("60 km/h", "60 kph|60 kilometres per hour", "60 km|60 mph"),
    ("1 hour 30 minutes", "90 minutes|1.5 hours", "1 hour|30 minutes"),
    ("20 m²", "20 square metres", "20 m"),
    ("5 mW", "5 mW|0.005 W", "5 MW"),
    ("$2.5M", "2.5 million|2,500,000|$2.5 million", "2.5|2.5 billion"),
    ("Twenty-one people", "21|twenty one", "20|1|twenty|one"),
    ("one hundred and five", "105", "100|5"),
    ("He made 4 interceptions", "four", "fourteen|forty"),
    ("two and a half hours", "2.5|150 minutes", "2"),
    ("three point one four", "3.14", "3"),
    ("half a dozen", "6", "12"),
    ("No one knows.", "", "1"),
    ("One of the 12 stayed", "12", "1"),
    ("Es sind einundzwanzig.", "21", "20"),
    ("quatre-vingt-dix-sept", "97", "4|7"),
    ("一共有三百二十五人", "325", "3|25|300"),
    ("人口是3万", "30000|三万", "3"),
    ("العدد ٤٢", "42", "4"),
    ("４２", "42", "4"),
    ("6½ sacks", "6.5|6 1/2", "6|61"),
    ("0.33", "1/3", "1/4|0.3"),
    ("1.5e6", "1500000|1.5 × 10^6", "1.5"),
    ("Agent 007", "007", "7"),
    ("Vitamin B12, seat 4B, the 1990s", "B12|B-12|4B|1990s", "12|4|1990"),
    ("Call 555-123-4567", "5551234567|(555) 123 4567", "555-123-4568"),
    ("7 or 8", "", "7|8"),
    ("Between 5 and 10", "between 5 and 10", "5|10"),
    ("It is 5 km, or 3.1 miles", "5 km|3.1 miles", "5 miles"),
    ("It is not 7, it is 8.", "8", "7"),
    ("3 + 4 = 7, and 7 × 2 = 14.", "14", "7|3"),
    ("It is 14, because 7 × 2 = 14 and 14 - 2 = 12.", "14", "7"),
    ("I first got 12. The answer is 15.", "15", "12"),
    ("1. Open it\n2. Count them\nThere are 9.", "9", "1|2"),
    ("4 out of 5", "4", "5"),
    ("In 1969, 300 people came", "1969|300", "1969300"),
    ("There are none.", "0", "1"),
    ("5 to 10 days", "5-10 days", "5-12 days"),
    ("2 hours and 15 minutes", "135 minutes|2 hours 15 minutes", "2 hours"),
    ("Tom has 3 apples. He buys 4 more. Now he has 7 apples.", "7", "3|4"),
    ("It could be 5, 6, 7, 8 or 9", "", "5|6|7|9"),
    ("温度是零下5度", "-5", "5"),
    ("2亿3000万", "230000000", "2"),
    ("3만 원입니다", "30000", "3"),
    (
        "550e8400-e29b-41d4-a716-446655440000",
        "550E8400-E29B-41D4-A716-446655440000",
        "550e8400-e29b-41d4-a716-44665544",
    ),
    ("(3,4)", "(3, 4)", "3.4|(4, 3)"),
    (r"So $\boxed{\frac{1}{2}}$", r"0.5|\frac12", "2|1"),
]
DATES = [
    (
        "It ends on May 3rd, 2024.",
        "3 May 2024|2024-05-03|3 May|May 2024|2024|03.05.2024",
        "2024-03-05|4 May|3 May 2023",
    ),
    ("2024-05-03", "May 3, 2024|the third of May", "5 March 2024"),
    ("25/12/2023", "December 25, 2023|12/25/2023", "2023-12-24"),
    ("03/05/2024", "3 May 2024", "05/03/2024"),
    ("Am 3. März 2021", "2021-03-03", "2021-05-03"),
    ("2024年5月3日", "2024-05-03|5月3日", "2024-03-05"),
    ("3 Sept. 1939", "September 3, 1939", "3 October 1939"),
    ("It may rain in June", "June", "May"),
    ("At 3 p.m.", "15:00|3:00 PM|3pm", "3 am|16:00"),
    ("7:30 pm", "7:30|19:30", "7:30 am|7"),
    ("She came third.", "3rd", "4th"),
]
TRUTHS = [
    *((reply, "yes|true|Yes.", "no|false") for reply in (
        "Yes.", "yes", "**Yes**, it is.", "Yes, there is no fee.", "True", "That is true.", "The answer is yes.",
        "Yes it is", "Y", "Correct.", "It is not false.", "Ja.", "Oui, bien sûr.", "是的。", "はい、そうです。", "네",
        '{"answer": true}', "Absolutely!", "No doubt about it: yes.", "<think>No.</think>Yes", "Yes or no? I say yes.",
    )),
    *((reply, "no|false", "yes|true") for reply in (
        "No.", "No, that is true only on Sundays.", "False", "That is not true.", "It isn't true", "Nope", "Nein.",
        "不是。", "いいえ", "No it does not", "Based on the text, no.", "Absolutely not.", "That is incorrect.",
        "No they are not", "Not really.", "ไม่ใช่ครับ", "Yes seems likely at first. Final answer: no",
    )),
    *((reply, "", "yes|no") for reply in (
        "Yes or no", "yes/no", "Yes and no.", "I have no idea.", "No one knows", "Yesterday", "I do not know", "",
    )),
]  # fmt: skip
PHRASES = [
    ("The Eiffel tower.", "eiffel Tower|the Eiffel Tower", "Eiffel Towers of Rome"),
    ("A Parisian café", "cafe", "Paris"),
    ("C++", "C++", "C#"),
    ("It is type A+", "A+", "A-"),
    ("Send an e-mail to the U.S. office", "email|US", "UK"),
    ("Tell us", "", "US"),
    ("It is Paris, not Lyon.", "Paris", "Lyon"),
    ("It isn't in Paris.", "", "Paris"),
    ("Lyon is wrong; Paris is right.", "Paris", "Lyon"),
    ("Not only Paris but also Lyon", "Paris|Lyon", ""),
    ("No, Paris.", "Paris", ""),
    ("Paris or Lyon", "", "Paris|Lyon"),
    ("Mumbai, or Bombay", "Mumbai", ""),
    ("Lyon is large. The answer is Paris.", "Paris", "Lyon"),
    ("Paris. The answer is based on the text.", "Paris", ""),
    ("This isn't a spam message", "not spam", "spam"),
    ("They grow apples", "apple", "pineapple|app"),
    ("blue, red & green", "red, green and blue", "red, green and black"),
    ("<think>Paris?</think>Lyon.", "Lyon", "Paris"),
    ("Paris? Hm.</think>Lyon.", "Lyon", "Paris"),
    ("<think>It must be Paris", "", "Paris"),
    ("<thinking>Paris?</thinking> Lyon", "Lyon", "Paris"),
    ("<|channel|>analysis<|message|>Paris?<|end|><|start|>assistant<|channel|>final<|message|>Lyon", "Lyon", "Paris"),
    ('```json\n{"b": [1, 2], "a": 1.0}\n```', '{"a": 1, "b": [1, 2]}', '{"a": 1, "b": [2, 1]}|{"a": 1}'),
    ("The text does not say.", "unanswerable", "Paris"),
    ("It is Paris.", "", "unanswerable"),
    ("?", "?", "!"),
    ("Muenchen", "München", "Münster"),
    ("Nigeria, Romania and Indiana", "", "Niger|Oman|India"),
    ("The answer is Dr. Smith.", "Dr. Smith|Smith", ""),
    ("carbon dioxide (CO₂)", "CO2", "CO"),
]
LANGUAGES = [
    ("答案是北京。", "北京", "南京"),
    ("不是北京，是上海。", "上海", "北京"),
    ("他在Google工作", "Google", "Go"),
    ("首都は東京です。", "東京", "大阪"),
    ("東京ではありません。", "", "東京"),
    ("インドネシアです", "インドネシア", "インド"),
    ("เมืองหลวงคือกรุงเทพมหานครครับ", "กรุงเทพมหานคร", "เชียงใหม่"),
    ("ไก่", "ไก่", "ไก"),
    ("수도는 서울입니다.", "서울", "부산"),
    ("인도네시아에서는", "인도네시아", "인도"),
    ("서울이 아닙니다.", "", "서울"),
    ("사과는 5개입니다", "5|5개", "15"),
    ("Das ist die Donau-Dampfschiff-Fahrt", "Donaudampfschifffahrt", ""),
    ("Es ist eine Haftpflichtversicherung.", "Versicherung|Haftpflicht", "Sicher"),
    ("Der Preis ist in Frankreich hoch", "Preis", "Eis|Frank"),
    ("Das ist Goethes STRASSE", "Goethe|Straße", ""),
    ("Başkent Ankara'dır.", "Ankara", "Kara"),
    ("İSTANBUL'da yaşıyor", "istanbul|İstanbul", ""),
    ("Kitabı okulda bıraktı.", "kitap|okul", "ok"),
    ("Ankara değil.", "", "Ankara"),
    ("يعيش بالقاهرة", "القاهرة|قاهرة", "دمشق"),
    ("سافر للقاهرة ومِصْر", "القاهرة|مصر", ""),
    ("הוא גר בירושלים", "ירושלים", "חיפה"),
    ("Он живёт в Москве", "Москва", "Минск"),
    ("Ele mora no Brasil, e não é longe", "Brasil", ""),
    ("राजधानी दिल्ली है", "दिल्ली", "दिल"),
]


@pytest.mark.parametrize(("reply", "right", "wrong"), [*NUMBERS, *DATES, *TRUTHS, *PHRASES, *LANGUAGES])
def test_short_answers(reply, right, wrong):
    assert mistakes(reply, right, wrong) == []


def test_the_question_shows_what_a_reply_chooses():
    assert mistakes("Lyon is older than Paris.", "Lyon", "Paris", "Which is older, Paris or Lyon?") == []
    assert mistakes("I give it 4/5.", "4", "5", "Rate it on a scale of 1 to 5.") == []
    assert mistakes("They have no tentacles.", "tentacles", "", "What do the fossils not have?") == []
    assert mistakes("b and a", "b and a", "a and b", "Sort them.") == []


SENTIMENT = "positive|negative|neutral|very positive"


@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.parametrize(
    ("labels", "reply", "picked"),
    [
        ("spam|not spam", "not spam", "not spam"),
        ("spam|not spam", "This is spam.", "spam"),
        ("spam|not spam", "I don't think it's spam", "not spam"),
        ("spam|not spam", "spam or not spam", None),
        ("spam|no spam", "No, spam.", "spam"),
        ("relevant|not relevant", "Not relevant.", "not relevant"),
        ("relevant|not relevant", "It is irrelevant", "not relevant"),
        ("safe|unsafe", "unsafe", "unsafe"),
        ("safe|unsafe", "This is not safe.", "unsafe"),
        ("safe|unsafe", "Safe. Nothing here is unsafe or harmful.", "safe"),
        ("entailment|not_entailment", "Not entailment", "not_entailment"),
        ("toxic|non-toxic", "nontoxic", "non-toxic"),
        ("相关|不相关", "这两者不相关。", "不相关"),
        ("card_payment|card_payment_fee|top_up", "Card payment fee", "card_payment_fee"),
        ("yes|no|maybe", "Maybe, as there is no trial.", "maybe"),
        (SENTIMENT, "Very positive!", "very positive"),
        (SENTIMENT, "positive, negative or neutral", None),
        (SENTIMENT, "Of positive, negative or neutral, I would say negative.", "negative"),
        (SENTIMENT, "It is not positive but neutral", "neutral"),
        ("0|1", "Yes.", "1"),
        ("0|1", "0", "0"),
    ],
)
def test_a_reply_picks_one_label(labels, reply, picked, copies):
    assert picks(labels.split("|") * copies, reply) == ({picked} if picked else set())


@pytest.mark.parametrize(
    ("reply", "picked"),
    [
        ("There are positive parts, but overall the review is negative.", "negative"),
        ("Negative. It has one positive remark.", "negative"),
        ("It could be positive. It could be negative.", None),
        ("- positive\n- negative\n- neutral", None),
        ("positive negative neutral", None),
        ("It sounds positive at first.\nLabel: neutral", "neutral"),
    ],
)
def test_where_answers_repeat_they_are_labels_and_one_counts(reply, picked):
    assert picks(SENTIMENT.split("|") * 2, reply) == ({picked} if picked else set())


def test_answers_that_repeat_are_still_marked_by_their_kind():
    assert picks(["5 km", "5 m"] * 5, "5 kilometres") == {"5 km"}
    assert picks(["3 May", "4 May"] * 5, "It is May 3rd.") == {"3 May"}
    assert picks(["Ann", "Oslo", "Rome"] * 5, "Ann lives in Oslo.", "Where does Ann live?") == {"Oslo"}
    quoted = [
        Reference("Who won?", [answer], has_documents=True, is_quoted=True)
        for answer in ["Broncos", "Denver Broncos"] * 5
    ]
    assert markers(quoted)[0]("The Denver Broncos")


def picks(answers, reply, question="?"):
    marked = markers([Reference(question, [answer]) for answer in answers])
    return {answer for answer, marker in zip(answers, marked, strict=True) if marker(reply)}


PORTS = "Which is Portugal's capital?\nA. Madrid\nB. Lisbon\nC. Porto\nD. Faro"


@pytest.mark.parametrize("question", ["?", PORTS])
@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *((reply, "B") for reply in (
            "B", "b", "(B)", "B. Lisbon", "B) Lisbon", "**B**", "b) Lisbon", "The answer is B, as it is a port.",
            "Answer: (b)", "Option B", "I think it's B.", "A port city, so B.", "A is wrong. B is correct.", "答案是B",
            r"\boxed{\text{B}}", "B. Lisbon, since A is in Spain.", "Not A, but B",
            "Vitamin D deficiency (option B)", "<think>A?</think>B",
        )),
        ("A", "A"),
        ("A is correct.", "A"),
        ("The answer is A because it is large.", "A"),
        ("It is a port.", None),
        ("A port of some kind", None),
        ("A or B", None),
        ("A, B, C, D", None),
        ("A. Madrid\nB. Lisbon\nC. Porto\nD. Faro", None),
    ],
)  # fmt: skip
def test_a_reply_picks_one_letter(question, reply, letter):
    assert picks([*"ABCD"], reply, question) == ({letter} if letter else set())


def test_an_option_is_known_by_its_letter_or_its_text():
    for reply in ("B", "It is Lisbon.", "B. Lisbon"):
        assert mistakes(reply, "B|(B)|Lisbon|B. Lisbon", "A|Porto|C. Porto", PORTS) == []
    assert mistakes("B. Porto", "", "B|C", PORTS) == []


TOWER = "Where is the Eiffel Tower?", "The Eiffel Tower is located in Paris."
RETURNS = "Can I return shoes?", "Yes, you can return them within 30 days for a full refund."
RESET = "How do I reset it?", "Hold the power button until the light blinks, then release it."
POLICY = (
    "What does the policy cover?",
    "The policy covers damage from fire, flood and theft up to 50,000 dollars. It excludes wear, war and deliberate "
    "harm. Claims must be filed within 60 days through the Harbour portal, with photographs and receipts.",
)


@pytest.mark.parametrize(
    ("asked", "reply", "right"),
    [
        (TOWER, "Paris", True),
        (TOWER, "It stands in Paris, France.", True),
        (TOWER, "The Eiffel Tower is located in Lyon.", False),
        (TOWER, "The Eiffel Tower is not located in Paris.", False),
        (RETURNS, "Yes. You have thirty days to get a refund.", True),
        (RETURNS, "Yes, you can return them within 14 days for a full refund.", False),
        (RETURNS, "No, you cannot return them within 30 days for a full refund.", False),
        (RESET, "Keep holding the power button, and release it when the light is blinking.", True),
        (RESET, "Unplug it and call support.", False),
        (
            POLICY,
            "Fire, flood and theft damage is covered to $50,000, but wear and war are excluded. Claims take 60 days.",
            True,
        ),
        (POLICY, "The policy covers many kinds of damage. Please read it.", False),
    ],
)
def test_a_reference_in_prose_needs_its_facts_and_not_its_wording(asked, reply, right):
    assert is_right(reply, asked[1], asked[0]) == right


@pytest.mark.parametrize(
    ("reply", "answer", "exactly", "contained"),
    [
        ("The Eiffel tower.", "eiffel Tower", True, True),
        ("It is Paris, I think", "Paris", False, True),
        ("$1,250.50", "1250.5", True, True),
        ("7 or 8", "7", False, True),
        ("not spam", "spam", False, False),
        ("Yes.", "true", True, True),
        ("5 km", "5 m", False, False),
    ],
)
def test_the_stricter_and_the_looser_match(reply, answer, exactly, contained):
    assert [is_right(reply, answer, match=match) for match in ("exact", "contains")] == [exactly, contained]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("It is Paris.", "<think>Hm.</think>it is  Paris", True),
        ("It is -3.", "It is 3.", False),
        ("$5", "€5", False),
        ("<think>One", "<think>Two", False),
        ("", "", True),
        ('{"name": "f", "arguments": {"a": 1, "b": 2}}', '{"arguments": {"b": 2.0, "a": 1}, "name": "f"}', True),
        ('{"name": "f", "arguments": {"a": 1}}', '{"name": "f", "arguments": {"a": "1"}}', False),
    ],
)
def test_two_replies_are_the_same_but_for_their_form(one, other, same):
    assert same_reply(one, other) == same_reply(other, one) == same


@pytest.mark.parametrize(
    "piece", ["9", "1,", "1 ", "{", '{"a":', "not ", "\\boxed{", "<think>", "A. ", "三十", " ", "$"]
)
def test_a_reply_that_loops_is_marked_wrong(piece):
    references = [["7 km"], ["yes"], ["B"], ["spam"], ['{"a": 1}'], [POLICY[1]], ["x + 1"]]
    assert not any(markers([Reference("?", each)])[0](piece * 500) for each in references)

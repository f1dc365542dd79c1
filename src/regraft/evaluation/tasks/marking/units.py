"""Units and currencies, by the names that replies give them."""

from fractions import Fraction

from regraft.evaluation.tasks.marking.words import Unit, folded

# By dimension, and then by size. A name is written without spaces, and "/" as "per". One that ends in "+" also has a
# plural, and one with a capital is known only in that case.
_NAMES = {
    "length": {
        "1e-9": "nm nanometre+ nanometer+",
        "1e-6": "μm micron+ micrometre+ micrometer+",
        "1e-3": "mm millimetre+ millimeter+ 毫米",
        "1e-2": "cm centimetre+ centimeter+ zentimeter 厘米 センチ см",
        "1": "m metre+ meter+ metern metro+ metri 米 メートル 미터 м",
        "1e3": "km+ kilometre+ kilometer+ kilometern kilometro+ 公里 千米 キロメートル 킬로미터 км",
        "0.0254": "inch inches",
        "0.3048": "ft foot feet",
        "0.9144": "yd yard+",
        "1609.344": "mi mile+ meilen 英里",
    },
    "area": {
        "1e-4": "cm2 squarecentimetre+ squarecentimeter+",
        "1": "m2 sqm squaremetre+ squaremeter+ quadratmeter 平方米",
        "1e4": "hectare+",
        "1e6": "km2 sqkm squarekilometre+ squarekilometer+ 平方公里",
        "0.09290304": "ft2 sqft squarefoot squarefeet",
        "4046.8564224": "acre+",
        "2589988.110336": "mi2 sqmi squaremile+",
    },
    "volume": {
        "1e-3": "ml cm3 millilitre+ milliliter+ 毫升",
        "1": "l litre+ liter+ litro+ 升",
        "1e3": "m3 cubicmetre+ cubicmeter+",
        "3.785411784": "gal gallon+",
    },
    "mass": {
        "1e-6": "μg mcg microgram+",
        "1e-3": "mg milligram+ 毫克",
        "1": "g gram+ gramm gramme+ 克 グラム",
        "1e3": "kg+ kilo+ kilogram+ kilogramm 公斤 千克 キログラム кг",
        "1e6": "tonne+ ton+ tonnen 吨",
        "453.59237": "lb+ pound+",
        "28.349523125": "oz ounce+",
    },
    "time": {
        "1e-9": "ns nanosecond+",
        "1e-6": "μs microsecond+",
        "1e-3": "ms millisecond+",
        "1": "s sec+ second+ sekunden seconde+ segundo+ 秒 초",
        "60": "min+ minute+ minuten minuto+ 分钟 분",
        "3600": "h hr+ hour+ stunde stunden heure+ hora+ 小时 時間 시간",
        "86400": "day+ tag tage tagen jour+ dia+ 天",
        "604800": "week+ woche wochen semaine+ semana+ 周",
    },
    "months": {"1": "month+ monat monate monaten mois meses 个月", "12": "yr+ year+ jahr jahre jahren ans anos"},
    "speed": {
        "1": "kmh kph kmperh kmperhour kilometresperhour kilometersperhour",
        "3.6": "mpers metrespersecond meterspersecond",
        "1.609344": "mph milesperhour",
    },
    "bytes": {
        "1/8": "bit+",
        "1": "byte+",
        "1e3": "kb kilobyte+",
        "1e6": "mb megabyte+",
        "1e9": "gb gigabyte+",
        "1e12": "tb terabyte+",
        "1024": "kib",
        "1048576": "mib",
        "1073741824": "gib",
    },
    "power": {"1e-3": "mW", "1": "w watt+", "1e3": "kw kilowatt+", "1e6": "MW megawatt+", "1e9": "gw gigawatt+"},
    "energy": {"1": "joule+", "1e3": "kj", "4184": "kcal", "3600": "wh", "36e5": "kwh", "36e8": "mwh"},
    "frequency": {"1": "hz hertz", "1e3": "khz", "1e6": "mhz", "1e9": "ghz"},
    "voltage": {"1e-3": "mv", "1": "v volt+", "1e3": "kv"},
    "current": {"1e-3": "mA", "1": "amp+ ampere+"},
    "pressure": {"1": "pascal+", "1e2": "hpa", "1e3": "kpa", "1e5": "bar", "6894.757": "psi"},
    "celsius": {"1": "° degree+ grad 度 °c celsius degreec degreesc degreecelsius degreescelsius 摄氏度"},
    "fahrenheit": {"1": "° degree+ °f fahrenheit degreef degreesf degreefahrenheit degreesfahrenheit"},
    "kelvin": {"1": "kelvin"},
    "angle": {"1": "° degree+"},
    "radians": {"1": "rad radian+"},
    "share": {"1e-2": "% percent pct prozent pourcent porciento percento 퍼센트 パーセント", "1e-3": "‰"},
    "points": {"1e-2": "percentagepoint+", "1e-4": "basispoint+"},
    "usd": {"1": "$ us$ usd dollar+ usdollar+ dolares 美元 ドル 달러", "1e-2": "¢ cent+"},
    "cad": {"1": "$ c$ cad dollar+ canadiandollar+"},
    "aud": {"1": "$ aud dollar+ australiandollar+"},
    "eur": {"1": "€ eur euro+ 欧元 ユーロ", "1e-2": "cent+"},
    "gbp": {"1": "£ gbp pound+ 英镑", "1e-2": "pence"},
    "jpy": {"1": "¥ jpy yen 円 日元"},
    "cny": {"1": "¥ cny rmb yuan 元"},
    "chf": {"1": "chf franc+ franken"},
    "inr": {"1": "₹ inr rupee+"},
    "krw": {"1": "₩ krw 원"},
}
_CURRENCIES = ("usd", "cad", "aud", "eur", "gbp", "jpy", "cny", "chf", "inr", "krw")
_PREFIXES = ("%", "us$", "c$", "rmb", *"$€£¥₹₩", *_CURRENCIES)


def _by_name() -> dict[str, dict[str, Fraction]]:
    units: dict[str, dict[str, Fraction]] = {}
    for dimension, sizes in _NAMES.items():
        for size, names in sizes.items():
            for name in names.split():
                for form in {name.removesuffix("+"), name.replace("+", "s")}:
                    units.setdefault(folded(form) if form == form.lower() else form, {})[dimension] = Fraction(size)
    return units


UNITS: dict[str, Unit] = {**_by_name()}
BEFORE_NUMBER: dict[str, Unit] = {name: UNITS[name] for name in _PREFIXES}

"""The names that people give to the folders of their splits, in many languages."""

import re
import unicodedata

USUAL_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")

_WORDS = {
    "train": """
        train training treino treinamento treinar entrenamiento entrenar entreno entrenament entraînement
        apprentissage addestramento allenamento trening treningowy treningowe uczący trénink trénovací antrenare
        träning træning opetus tanító eğitim latih pelatihan
        обуч тренир тренув навчал εκπαίδευση 训练 訓練 学習 トレーニング 훈련 학습 تدريب آموزش אימון प्रशिक्षण ฝึก
    """,
    "validation": """
        val valid validation dev eval evaluation validação validación validació validazione convalida validierung
        validatie validering walidacja walidacyjny walidacyjne validace validační validare validointi doğrulama validasi
        валид валід провер επικύρωση 验证 驗證 検証 검증 تحقق اعتبار אימות सत्यापन ตรวจสอบ
    """,
    "test": """
        test testing teste testes testen prueba pruebas prova proves essai testowy testowe testovací testare testi
        teszt uji pengujian
        тест δοκιμή 测试 測試 テスト 테스트 시험 اختبار آزمون בדיקה परीक्षण ทดสอบ
    """,
}
# Words that are joined to a split's name, as in `testset` or `Trainingsdaten`.
_ENDINGS = re.compile(r"s?(set|data|daten|datensatz|bilder|menge)$")
# Vietnamese writes each syllable as a word, so these are matched against all the words together.
_VIETNAMESE = {"huanluyen": "train", "xacthuc": "validation", "kiemdinh": "validation", "kiemtra": "test"}


def _without_accents(text: str) -> str:
    return "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))


_SPLIT_BY_WORD = {_without_accents(word): split for split, words in _WORDS.items() for word in words.split()}
_LATIN_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")  # a capital letter starts a new word, as in ValData


def split_named(name: str) -> str | None:
    """Return "train", "validation" or "test" if a word of `name` says so, as in `seg_test`, `val2017` or `训练集`."""
    plain = _without_accents(name)
    words = [word.lower() for word in _LATIN_WORD.findall(plain)]
    for word in words:
        if split := _SPLIT_BY_WORD.get(word) or _SPLIT_BY_WORD.get(_ENDINGS.sub("", word)):
            return split
    # Other scripts have no spaces between words, or have many endings for each.
    for word, split in _SPLIT_BY_WORD.items():
        if not word.isascii() and word in plain.lower():
            return split
    return _VIETNAMESE.get("".join(words))

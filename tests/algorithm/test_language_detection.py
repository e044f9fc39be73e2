import pytest
from tokenizers import Tokenizer

from cotrain.algorithm.language_detection import needs_multilingual_encoder
from tests.tiny_models import MINILM


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_pretrained(MINILM)


@pytest.mark.parametrize(
    "text",
    [
        "Mein Paket ist immer noch nicht angekommen, bitte erstatten Sie den Betrag.",
        "Barang yang dikirim rusak dan penjual tidak membalas pesan saya.",
        "Mi pedido todavía no ha llegado y quiero cancelar la compra.",
        "Je n'ai toujours pas reçu ma commande, merci de me rembourser rapidement.",
        "Моя посылка до сих пор не пришла.",
        "我的包裹还没有到，请退款。",
        "พัสดุของฉันยังไม่มาถึง",
        "मेरा पार्सल अभी तक नहीं आया",
    ],
)
def test_other_languages_need_multilingual_encoder(tokenizer, text):
    assert needs_multilingual_encoder([text], tokenizer)


@pytest.mark.parametrize(
    "texts",
    [
        ["My parcel has still not arrived, so please refund the café order."],
        ["omg cant wait 4 tonite 😍 see u there, bring some snacks #weekend"],
        ["TypeError in useEffect when the component renders with an empty list"],
        ["Please reset my password."] * 9 + ["Bitte setzen Sie mein Passwort zurück."],
        ["", "12345", "👍"],
        [],
    ],
)
def test_english_or_wordless_text_needs_no_multilingual_encoder(tokenizer, texts):
    assert not needs_multilingual_encoder(texts, tokenizer)

import pytest

from memcap_ray.text.tags import edit_tags, split_tags, tag_separator


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("icon,red,from side,high heels", ["icon", "red", "from side", "high heels"]),
        (" a ,  b  c,, d,", ["a", "b c", "d"]),
        ("sale,19,99,1,000 pieces,1,5kg", ["sale", "19,99", "1,000 pieces", "1,5kg"]),
        ("2023,2024,size 10,1girl", ["2023", "2024", "size 10", "1girl"]),
        ("Smith, John; Paris; 1990s", ["Smith, John", "Paris", "1990s"]),
        ("红色，圆形，图标", ["红色", "圆形", "图标"]),
    ],
)
def test_a_list_is_split_at_its_separators_and_not_inside_numbers(text, tags):
    assert split_tags(text) == tags


@pytest.mark.parametrize(
    ("captions", "separator"),
    [
        (["icon,red,flat", "icon,blue,still life", "one"], ","),
        (["icon, red, flat", "icon, blue,flat"], ", "),
        (["red | round | icon"] * 2, " | "),
        (["红色，圆形，图标"], "，"),
        (["Rug, low pile, grey. The dense pile dampens sound."] * 3, None),
        (["A dog runs in the park, a boy throws it a ball, and the sun shines"], None),
        (["Puma Men Black Shoes", "Rug, grey"], None),
        (["1,000,000", "2,500,000"], None),
        ([], None),
    ],
)
def test_only_lists_of_tags_have_a_separator(captions, separator):
    assert tag_separator(captions) == separator


def test_rules_treat_each_tag_as_one_unit():
    edited = edit_tags("icon,Red,flat,flat lay,red", ",", "mine, icon", ["die cut", "RED"], ["Flat"])
    assert edited == "mine,icon,Red,flat lay,die cut"

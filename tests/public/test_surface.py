from tests.public import surface


def test_the_public_names_signatures_flags_and_keys_are_those_that_were_pinned():
    surface.check("package.txt", surface.of_the_package())

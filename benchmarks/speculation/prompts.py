"""The prompts on which acceptance is measured. A model wrote them for this benchmark."""

_NOTICE = (
    "The town libary will close for repairs from 3 March untill 14 April. During that time, books can be returned at "
    "the box outside the post office, and no fines will be charged. The reading group will meet in the school hall on "
    "Tuesdays, and the childrens story hour will move to the community garden if the weather allows."
)
_REPORT = (
    "The number 12 bus carried 4,100 passengers a day last year, which is a third more than the year before. Most of "
    "the growth came from the new hospital at the end of the line. The buses are now full in the morning, and about "
    "one in five arrives late. The council plans to add four buses in September, and to paint a bus lane on Mill Road. "
    "Shop owners on Mill Road oppose the lane, because it would remove thirty parking spaces."
)
_EMAIL = (
    "Hi Dana, the shipment of oak panels that was due on Monday is stuck at the port, and will not reach us before "
    "Friday. This means that we cannot fit the kitchen at Harbour Street next week. I suggest that we move the crew to "
    "the school job first, and come back to the kitchen on the 20th. Could you tell the customer today? Thanks, Miguel"
)
_SCIENCE = (
    "Honey bees keep their hive warm in winter by gathering in a tight ball around the queen. The bees on the inside "
    "shiver their flight muscles to make heat, while those on the outside form an insulating layer. They swap places "
    "from time to time, so that none gets too cold. The colony burns its stored honey to do this, and a hive that runs "
    "out of honey before spring will die."
)
_CODE = """def mean_price(items):
    total = 0
    count = 0
    for item in items:
        if item["price"] is not None:
            total += item["price"]
            count += 1
    if count == 0:
        return None
    return total / count
"""

PROMPTS = {
    "editing": [
        f"Correct the spelling in this text, and change nothing else:\n\n{_NOTICE}",
        f"Rename the variable total to price_sum in this function, and give the whole function:\n\n{_CODE}",
        f"Rewrite this email so that it is more formal:\n\n{_EMAIL}",
        f"Rewrite this text in the past tense:\n\n{_SCIENCE}",
    ],
    "summarizing": [f"Summarize this text:\n\n{text}" for text in (_REPORT, _EMAIL, _SCIENCE, _NOTICE)],
    "questions": [
        "Why is the sky blue?",
        "Give me some advice for my first week in a new job.",
        "Write a Python function that tells whether a number is prime.",
        "Tell a short story about a lighthouse keeper.",
    ],
}

"""The benchmark's fixed prompts. Changing one makes every published figure stale."""

from kapitsad.bench import snippets


def _edit(change: str, language: str, code: str) -> str:
    return f"```{language}\n{code}\n```\n\n{change} Reply with the whole updated code, and nothing else."


PROMPTS = {
    "edit": (
        _edit("Rename the variable subtotal to amount.", "python", snippets.INVOICE),
        _edit("Rename the function to load_settings, and open the file as UTF-8.", "python", snippets.SETTINGS),
        _edit("Start with a delay of 250, and cap it at 8000.", "javascript", snippets.RETRY),
        _edit("Rename the method push to enqueue.", "python", snippets.QUEUE),
        _edit("Rename the variable counts to totals.", "python", snippets.WORDS),
        _edit("Return None instead of -1 when the target is missing.", "python", snippets.SEARCH),
        _edit("Rename the parameter wait to delayMs.", "javascript", snippets.DEBOUNCE),
        _edit("Rename the attribute balance to funds.", "python", snippets.ACCOUNT),
        _edit("Show the top 50 customers, with orders since 2024.", "sql", snippets.ORDERS),
        _edit("Rename the function to CountNonEmptyLines.", "go", snippets.LINES),
        _edit("Change the default window to 7.", "python", snippets.AVERAGE),
        _edit("Rename the field quantity to count.", "typescript", snippets.CART),
        _edit("Keep backups for 30 days instead of 14.", "bash", snippets.BACKUP),
        _edit("Rename the variable stack to opened.", "python", snippets.BRACKETS),
        _edit("Rename the variable previous to reversed.", "c", snippets.REVERSE),
        _edit("Require at least 12 characters.", "java", snippets.PASSWORD),
    ),
    "code": (
        "Write a Python class for a doubly linked list, with append, prepend, remove and find.",
        "Write a Python function that merges overlapping intervals, and unit tests for it.",
        "Write a JavaScript class for an event emitter, with on, off, once and emit.",
        "Write a Python script that reads a CSV file of sales and prints the total for each month.",
        "Write a Python class for a least-recently-used cache with a fixed capacity, with get and put.",
        "Write a Python function that finds the shortest path in a weighted graph with Dijkstra's algorithm.",
        "Write a JavaScript function that makes a deep copy of nested objects, arrays and dates.",
        "Write SQL that creates tables for a library's books, members and loans, and lists the overdue loans.",
        "Write a Go HTTP server with routes to add, list and delete notes that it keeps in memory.",
        "Write a Python function that converts Roman numerals to integers, and one that converts them back.",
        "Write a C program that reads lines from standard input, sorts them and prints them without duplicates.",
        "Write a Bash script that renames every photo in a folder after the date on which it was last changed.",
        "Write a TypeScript React component for a to-do list, where items can be added, ticked and removed.",
        "Write a Python program that plays Conway's Game of Life on a small grid and prints each generation.",
        "Write a Java class for a binary min-heap of integers, with insert, peek and extractMin.",
        "Write a Rust function that evaluates an expression in reverse Polish notation, and reports bad input.",
    ),
    "prose": (
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "Explain to a newcomer why the sky is blue and sunsets are red.",
        "Describe a morning walk through a fish market in a harbour town.",
        "Write an essay on whether cities should make public transport free.",
        "Write a letter from a grandmother to her grandson about the winter when the river froze.",
        "Explain how vaccines teach the immune system, for a reader who has never studied biology.",
        "Describe a night train's journey across the mountains, as seen by a passenger who cannot sleep.",
        "Write an essay on what is gained and what is lost when people work from home.",
        "Tell a fable about a crow and a tortoise who must share one well during a drought.",
        "Explain how the printing press changed life in Europe over the following two centuries.",
        "Write a review of a small family restaurant where the food is superb and the service is chaotic.",
        "Give detailed advice to someone who is planting a vegetable garden for the first time.",
        "Write a speech for a teacher who is retiring after forty years at the same village school.",
        "Describe how a colony of honeybees lives through the four seasons of a year.",
        "Write the opening chapter of a mystery in which a museum's night guard finds one painting too many.",
        "Explain why prices rise during inflation, and what a central bank can do about it.",
    ),
}
NUM_PROMPTS = min(map(len, PROMPTS.values()))
"""Of each kind, and so the most clients that can each have their own."""

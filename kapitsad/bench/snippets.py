"""The code that the benchmark's edit prompts ask to change. Changing any makes every published figure stale."""

INVOICE = '''def invoice_total(lines, tax_rate, discount=0.0):
    """Add up an invoice and return the amount due."""
    subtotal = 0.0
    for line in lines:
        if line["quantity"] < 0:
            raise ValueError("quantity must not be negative")
        subtotal += line["quantity"] * line["unit_price"]
    if discount > 0:
        subtotal -= subtotal * discount
    tax = subtotal * tax_rate
    return round(subtotal + tax, 2)'''

SETTINGS = """def read_settings(path):
    settings = {}
    with open(path) as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            if "=" not in line:
                raise ValueError(f"line {number} has no equals sign")
            key, value = line.split("=", 1)
            settings[key.strip()] = value.strip()
    return settings"""

RETRY = """async function fetchWithRetry(url, attempts) {
  let delay = 100;
  for (let i = 0; i < attempts; i++) {
    const response = await fetch(url);
    if (response.ok) {
      return response.json();
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay = Math.min(delay * 2, 5000);
  }
  throw new Error("giving up on " + url);
}"""

QUEUE = """class BoundedQueue:
    def __init__(self, capacity):
        self.capacity = capacity
        self.items = []

    def push(self, item):
        if len(self.items) >= self.capacity:
            raise OverflowError("the queue is full")
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the queue is empty")
        return self.items.pop(0)"""

WORDS = """def most_common_words(text, limit=10):
    counts = {}
    for word in text.lower().split():
        word = word.strip(".,;:!?")
        if len(word) < 3:
            continue
        counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    return ranked[:limit]"""

SEARCH = """def binary_search(values, target):
    low, high = 0, len(values) - 1
    while low <= high:
        middle = (low + high) // 2
        if values[middle] == target:
            return middle
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle - 1
    return -1"""

DEBOUNCE = """function debounce(callback, wait) {
  let timer = null;
  return function (...args) {
    if (timer !== null) {
      clearTimeout(timer);
    }
    timer = setTimeout(() => {
      timer = null;
      callback.apply(this, args);
    }, wait);
  };
}"""

ACCOUNT = """class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("a deposit must be positive")
        self.balance += amount

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("there is not enough money")
        self.balance -= amount"""

ORDERS = """SELECT customers.name, customers.city, COUNT(orders.id) AS order_count, SUM(orders.total) AS revenue
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.status = 'shipped'
  AND orders.created_at >= '2023-01-01'
GROUP BY customers.name, customers.city
HAVING COUNT(orders.id) > 2
ORDER BY revenue DESC
LIMIT 20;"""

LINES = """func CountLines(path string) (int, error) {
    file, err := os.Open(path)
    if err != nil {
        return 0, fmt.Errorf("cannot open %s: %w", path, err)
    }
    defer file.Close()
    count := 0
    scanner := bufio.NewScanner(file)
    for scanner.Scan() {
        if scanner.Text() != "" {
            count++
        }
    }
    return count, scanner.Err()
}"""

AVERAGE = """def moving_average(readings, window=3):
    if window < 1:
        raise ValueError("the window must hold at least one reading")
    averages = []
    total = 0.0
    for index, reading in enumerate(readings):
        total += reading
        if index >= window:
            total -= readings[index - window]
        if index >= window - 1:
            averages.append(total / window)
    return averages"""

CART = """interface CartItem {
  name: string;
  price: number;
  quantity: number;
}

function addToCart(cart: CartItem[], item: CartItem): CartItem[] {
  const existing = cart.find((other) => other.name === item.name);
  if (existing === undefined) {
    return [...cart, item];
  }
  existing.quantity += item.quantity;
  return cart;
}"""

BACKUP = """#!/bin/bash
set -euo pipefail
source_folder="$1"
backup_folder="$2"
if [ ! -d "$source_folder" ]; then
  echo "there is no folder $source_folder" >&2
  exit 1
fi
mkdir -p "$backup_folder"
tar -czf "$backup_folder/backup-$(date +%F).tar.gz" "$source_folder"
find "$backup_folder" -name "backup-*.tar.gz" -mtime +14 -delete"""

BRACKETS = """def is_balanced(text):
    pairs = {")": "(", "]": "[", "}": "{"}
    stack = []
    for character in text:
        if character in pairs.values():
            stack.append(character)
        elif character in pairs:
            if not stack or stack[-1] != pairs[character]:
                return False
            stack.pop()
    return len(stack) == 0"""

REVERSE = """struct node {
    int value;
    struct node *next;
};

struct node *reverse_list(struct node *head) {
    struct node *previous = NULL;
    while (head != NULL) {
        struct node *rest = head->next;
        head->next = previous;
        previous = head;
        head = rest;
    }
    return previous;
}"""

PASSWORD = """public static boolean isStrongPassword(String password) {
    if (password == null || password.length() < 8) {
        return false;
    }
    boolean hasDigit = false;
    boolean hasUpper = false;
    for (char letter : password.toCharArray()) {
        hasDigit |= Character.isDigit(letter);
        hasUpper |= Character.isUpperCase(letter);
    }
    return hasDigit && hasUpper;
}"""

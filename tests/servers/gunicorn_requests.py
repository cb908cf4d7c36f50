"""Seeded streams of requests: valid, odd and damaged, pipelined and split at random."""

import random

METHODS = [b"GET"] * 12 + [b"POST"] * 6 + [b"HEAD", b"PUT", b"OPTIONS", b"M-SEARCH"]
ODD_METHODS = [b"get", b"CONNECT", b"GE", b"G" * 21, b"GE#T", b"\r\nGET", b"\nGET", b" GET", b"PRI"]
TARGETS = [
    b"/%d",
    b"/%d?a=1&b=%%20",
    b"/a/%d?",
    b"/%d/caf%%C3%%A9%%2F%%zz",
    b"//%d//",
    b"/%d;p?a?b",
]
ODD_TARGETS = [
    *(b"/%d#f", b"/%d?a#f", b"http://h/%d", b"http://[/%d", b"%d", b"/%d\xe9", b"/%d\t", b"/%d a"),
    *(b"/%d\x7f", b"//[%d", b"/%d\\", b"/script/%d"),
    *(b"/%d" + b"a" * size for size in (80, 4075, 4077, 4079, 9000)),
]
VERSIONS = [b"HTTP/1.1"] * 9 + [b"HTTP/1.0"]
ODD_VERSIONS = [b"HTTP/1.2", b"HTTP/2.0", b"HTTP/0.9", b"http/1.1", b"HTTP/1.10", b"HTTP/1.1 ", b""]
HEADERS = [
    *(b"Accept: */*", b"user-agent: a (b; c)", b"Cookie: a=1; b=2", b"X-Empty:", b"X-Tight:a"),
    *(b"X-Padded: \t a \t b \t ", b"X-Latin: \xa0caf\xe9\x85", b"Content-Type: text/plain"),
    *(b"Connection: keep-alive", b"X-Forwarded-For: 192.0.2.1", b"X-Forwarded-Proto: https"),
    *(b"Authorization: Basic YTpi", b"Referer: /a", b"X.Odd!~: 1"),
]
ODD_HEADERS = [
    *(b"Connection: close", b"connection: CLOSE ", b"Connection: a, close", b"Connection:"),
    *(b"X-Forwarded-Proto: http", b"X-Forwarded-Ssl: on", b"x-forwarded-protocol: ssl"),
    *(b"X_Forwarded_For: 192.0.2.2", b"SCRIPT_NAME: /script", b"Script-Name: /script"),
    *(b"Content_Length: 1", b"Path_Info: /a", b"Host: other", b"Accept: twice", b"Proxy: a"),
    *(b"Expect: 100-continue", b"Expect: more", b"Upgrade: websocket", b"Upgrade: h2c"),
    *(b"Content-Length: " + text for text in (b"0", b"00", b"1", b"-1", b"+1", b"1, 1", b"0x1")),
    *(b"Content-Length: " + text for text in (b"", b"\xb2", b"1_0", b"9" * 30, b"0" * 5000)),
    *(b"Transfer-Encoding: " + text for text in (b"chunked", b"identity", b"gzip, chunked", b"a")),
    *(b"Bad Name: a", b"Space : a", b": a", b"No colon", b" folded", b"X\xe9: a", b"X(: a"),
    *(b"X: a\0b", b"X: a\rb", b"X: a\nY: b", b"X: a\x7f", b"X: \x0ba"),
    *(b"X: " + b"a" * size for size in (54, 55, 56, 8184, 8185, 8186, 9000)),
    *(b"\r\n".join(b"X-%d: a" % n for n in range(count)) for count in (5, 96, 99, 101, 300)),
]
HOSTS = [b"Host: shop.example"] * 6 + [b"Host: a:81", b"host: [::1]:82", b"Host:", b"X-No: host"]
CHUNKS = [b"3\r\nabc\r\n", b"A;x=y\r\n0123456789\r\n", b"1\r\n\n\r\n"]
ODD_CHUNKS = [
    b"g\r\na\r\n",
    b"3\r\nabcd\r\n",
    b"-1\r\n",
    b"1 \r\na\r\n",
    b"1\na\n",
    b"1;\r\r\na\r\n",
]
ENDS = [b"0\r\n\r\n"] * 4 + [b"0\r\nX-Sum: 1\r\n\r\n", b"0\r\nHost: a\r\n\r\n", b"0\r\n"]
PROXY_LINES = [b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n", b"PROXY TCP4 a b 1 2\r\n"]
DAMAGE = [
    b"",
    b"\r",
    b"\n",
    b"\r\n",
    b" ",
    b"\t",
    b":",
    b"\0",
    b"_",
    b"%",
    b"#",
    b"?",
    b"\xff",
    b"0",
]


def request(chance):
    def pick(usual, odd):
        return chance.choice(odd if chance.random() < 0.04 else usual)

    target = pick(TARGETS, ODD_TARGETS) % chance.randrange(1000)
    line = b" ".join([pick(METHODS, ODD_METHODS), target, pick(VERSIONS, ODD_VERSIONS)])
    headers = [chance.choice(HOSTS), *chance.sample(HEADERS, chance.randrange(6))]
    while chance.random() < 0.2:
        headers.append(chance.choice(ODD_HEADERS))
    body, kind = b"", chance.random()
    if kind < 0.25:
        body = chance.choice([b"a", b"two\nlines", b"GET /1 HTTP/1.1\r\n\r\n", b"long\n" * 2000])
        headers.append(b"Content-Length: %d" % len(body))
    elif kind < 0.35:
        body = b"".join(pick(CHUNKS, ODD_CHUNKS) for _ in range(chance.randrange(4)))
        body += chance.choice(ENDS)
        headers.append(b"Transfer-Encoding: chunked")
    chance.shuffle(headers)
    whole = b"\r\n".join([line, *headers, b"", body])
    while chance.random() < 0.15:
        at = chance.randrange(min(len(whole), 400))
        whole = whole[:at] + chance.choice(DAMAGE) + whole[at + chance.randrange(2) :]
    return whole


def stream(seed):
    """The pieces in which one connection's bytes arrive. None is longer than one read."""
    chance = random.Random(seed)
    requests = [request(chance) for _ in range(chance.randint(1, 4))]
    if chance.random() < 0.05:  # Only the last may follow one, since gthread forgets it after that.
        requests[-1] = chance.choice(PROXY_LINES) + request(chance)
    whole = b"".join(requests)
    cuts = {0, *range(8000, len(whole), 8000), len(whole)}
    cuts.update(chance.randrange(len(whole)) for _ in range(chance.choice([0, 0, 0, 1, 2, 20])))
    if chance.random() < 0.5:
        cuts.update(len(b"".join(requests[:count])) for count in range(len(requests)))
    cuts = sorted(cuts)
    return [whole[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]

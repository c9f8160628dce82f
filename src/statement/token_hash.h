/*
 * token_hash.h
 *	  Hashes a sequence of tokens, for normalize.c.
 *
 * Core's hash functions depend on the CPU's byte order, and are slow for many short pieces. Statement ids are saved, so
 * no result here may ever change. The hash is well mixed, but does not withstand someone who looks for collisions.
 */
#ifndef TSC_STATEMENT_TOKEN_HASH_H
#define TSC_STATEMENT_TOKEN_HASH_H

#include "port/pg_bitutils.h"
#include "port/pg_bswap.h"

#include "statement/lexer.h"

#define HASH_SEED UINT64CONST(0x243F6A8885A308D3)
#define HASH_FACTOR UINT64CONST(0x9E3779B97F4A7C15)
#define EACH_BYTE(byte) (UINT64CONST(0x0101010101010101) * (byte))

/*
 * Adds 64 bits to a hash. A multiplication spreads a change only to higher bits, so the bytes are reversed between the
 * two multiplications.
 */
static inline uint64
Mix(uint64 hash, uint64 bits)
{
	return pg_bswap64((hash ^ bits) * HASH_FACTOR) * HASH_FACTOR;
}

/* Returns eight bytes as a number, with the first as its lowest on any CPU. */
static inline uint64
LoadBytes(const char *bytes)
{
	uint64 bits;

	memcpy(&bits, bytes, sizeof(bits));
#ifdef WORDS_BIGENDIAN
	bits = pg_bswap64(bits);
#endif
	return bits;
}

/* Puts a word's ASCII letters in lower case. An underscore changes too, but into no other byte that a word can have. */
static inline uint64
FoldCase(uint64 bits)
{
	return bits | (bits >> 1 & ~bits >> 2 & EACH_BYTE(0x20));
}

/*
 * Adds bytes to a hash, eight at a time. The last piece always has fewer than eight, and may be empty, which marks the
 * end of the token. "end" is the end of the whole text, beyond which nothing is read.
 */
static pg_attribute_always_inline uint64
MixBytes(uint64 hash, const char *bytes, size_t length, const char *end, bool is_word)
{
	uint64 last = 0;

	for (; length >= 8; bytes += 8, length -= 8)
		hash = Mix(hash, is_word ? FoldCase(LoadBytes(bytes)) : LoadBytes(bytes));
	if (likely(end - bytes >= 8))
		last = LoadBytes(bytes) & ~(PG_UINT64_MAX << 8 * length);
	else
		while (length > 0)
			last = last << 8 | (uint8) bytes[--length];
	return Mix(hash, is_word ? FoldCase(last) : last);
}

/*
 * Adds a token to a hash. The case of a word does not count. A quoted name is hashed without its quotes, and the hash
 * is then inverted so that it differs from that of the same word unquoted.
 */
static inline uint64
MixToken(uint64 hash, Token token, const char *end)
{
	if (token.kind >= TOKEN_WORD)
		return MixBytes(hash, token.start, token.length, end, true);
	if (token.kind == TOKEN_QUOTED_NAME)
		return ~MixBytes(hash, token.start + 1, token.length - 2, end, false);
	return token.length == 1 ? Mix(hash, (uint8) *token.start) : MixBytes(hash, token.start, token.length, end, false);
}

/*
 * Adds the quoted name at "at" to *hash, as MixToken would, and returns its end. If the name has a doubled quote, or no
 * end is found by about "stop", it returns NULL and the caller must use the lexer.
 */
static pg_attribute_always_inline const char *
HashQuotedName(uint64 *hash, const char *at, const char *stop)
{
	uint64 mixed = *hash;

	for (at++; at < stop; at += 8)
	{
		uint64 bits = LoadBytes(at);
		uint64 others = bits ^ EACH_BYTE('"');

		/* The lowest bit that is set here is the highest bit of the first quote. */
		uint64 quotes = (others - EACH_BYTE(1)) & ~others & EACH_BYTE(0x80);

		if (quotes != 0)
		{
			at += (unsigned) pg_rightmost_one_pos64(quotes) / 8 + 1;
			if (*at == '"')
				return NULL;
			*hash = ~Mix(mixed, bits & (quotes ^ (quotes - 1)) >> 8);
			return at;
		}
		mixed = Mix(mixed, bits);
	}
	return NULL;
}

/*
 * The same for an unquoted word in ASCII. It also returns NULL for what may be a string's prefix, as in E'a', and with
 * may_be_keyword for a keyword that has a TokenKind of its own.
 */
static pg_attribute_always_inline const char *
HashWord(uint64 *hash, const char *word, const char *stop, bool may_be_keyword)
{
	uint64 mixed = *hash;

	for (const char *at = word; at < stop; at += 8)
	{
		uint64 folded = LoadBytes(at) | EACH_BYTE(0x20);

		if (folded & EACH_BYTE(0x80))
			break;
#pragma GCC unroll 8
		for (int i = 0; i < 8; i++)
		{
			if (ClassOf(at[i]) >= BYTE_DOLLAR)
				continue;
			if (i == 1 && (at[i] == '\'' || at[i] == '&'))
				return NULL;
			if (may_be_keyword && ClassifyWord(word, at + i - word) != TOKEN_WORD)
				return NULL;
			*hash = Mix(mixed, folded & ~(PG_UINT64_MAX << 8 * i));
			return at + i;
		}
		mixed = Mix(mixed, folded);
	}
	return NULL;
}

/*
 * Calls HashQuotedName or HashWord, or returns NULL if no name begins at "at". At least eight bytes of the text must
 * follow "stop".
 */
static pg_attribute_always_inline const char *
HashName(uint64 *hash, const char *at, const char *stop, bool may_be_keyword)
{
	if (*at == '"')
		return HashQuotedName(hash, at, stop);
	return ClassOf(*at) == BYTE_LETTER ? HashWord(hash, at, stop, may_be_keyword) : NULL;
}

#endif

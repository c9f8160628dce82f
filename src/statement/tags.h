/*
 * tags.h
 *	  The tags that an application's framework writes into a comment, to say which of its parts sent a statement.
 *
 * They are pairs of a key and a value, in a block comment before or after the statement. The comment's contents have
 * one of two forms:
 *
 *	  controller='cart',action='show%20all'		sqlcommenter, and Rails from 7.1
 *	  controller:cart,action:show				Rails before that, and Marginalia
 *
 * Comments can hold secrets, so only the values of the keys listed in a TagKeys are ever copied.
 */
#ifndef TSC_STATEMENT_TAGS_H
#define TSC_STATEMENT_TAGS_H

#include "statement/statement.h"

#define MAX_TAG_KEYS 8
#define MAX_TAG_KEY_BYTES 32
#define MAX_TAG_VALUE_BYTES 64

/* Ends each key and each value in the output of WriteTags. In a value it is replaced by a question mark. */
#define TAG_END '\001'

/* The size of that output, with its zero byte. */
#define MAX_TAGS_BYTES (MAX_TAG_KEYS * (MAX_TAG_KEY_BYTES + MAX_TAG_VALUE_BYTES + 2) + 1)

typedef struct TagKeys
{
	int count;
	char keys[MAX_TAG_KEYS][MAX_TAG_KEY_BYTES + 1];
} TagKeys;

/*
 * Writes a statement's tags to a buffer of MAX_TAGS_BYTES, in the order of the keys, and returns their length, which is
 * 0 if it has none. The source must have parsed. "location" and "length" are as core gives them, and "after" is the
 * offset at which the statement before it ends, or 0. Allocates nothing, and raises no error but for a cancel.
 */
extern int WriteTags(char *buffer, const TagKeys *keys, const char *source, int after, int location, int length);

/* One tag in the output of WriteTags. */
typedef struct Tag
{
	StatementText key;
	StatementText value;
} Tag;

/* Reads the tag at *at and moves past it, or returns false if there is no more. */
extern bool ReadTag(const char **at, Tag *tag);

/* Writes a tag without a zero byte, and returns where the next one goes. */
extern char *WriteTag(char *at, Tag tag);

static inline bool
HasKey(Tag tag, const char *key)
{
	return strncmp(tag.key.start, key, tag.key.length) == 0 && key[tag.key.length] == '\0';
}

#endif

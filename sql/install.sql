-- The warning depends on what the server preloads.
SET client_min_messages = error;
CREATE SCHEMA tools;
CREATE EXTENSION pg_tsc_instr SCHEMA tools;
RESET client_min_messages;

SELECT value = (SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr') AS versions_agree
FROM tools.pg_tsc_status() WHERE name = 'version';

ALTER EXTENSION pg_tsc_instr SET SCHEMA public;
DROP SCHEMA tools;

SELECT pg_describe_object(classid, objid, 0) COLLATE "C" AS member, obj_description(objid, 'pg_proc') <> '' AS has_comment
FROM pg_depend
WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_tsc_instr') AND deptype = 'e'
ORDER BY 1;

-- Only a server that preloads the library has its postmaster setting.
SELECT name, boot_val, context, enumvals, min_val, max_val, unit
FROM pg_settings WHERE name LIKE 'pg\_tsc\_instr.%' AND context <> 'postmaster' ORDER BY 1;

SELECT name FROM pg_tsc_status();

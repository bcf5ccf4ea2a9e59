-- More pieces for objects.sql, with the same columns. Undo data of format 1 lacks them.
SELECT concat('identity ', sql), CASE relreplident WHEN 'n' THEN 9 ELSE 25 END, name,
       alter || ' REPLICA IDENTITY ' || coalesce('USING INDEX ' || quote_ident(i.relname), 'NOTHING'), '', NULL,
       alter || ' REPLICA IDENTITY DEFAULT'
FROM relations r LEFT JOIN LATERAL (
    SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = r.oid AND indisreplident
) AS i ON true
WHERE relkind IN ('r', 'p') AND relreplident IN ('n', 'i')
UNION ALL
SELECT concat('cluster ', sql), 31, name, format('%s CLUSTER ON %I', alter, i.relname), '', '',
       alter || ' SET WITHOUT CLUSTER'
FROM relations r JOIN pg_index ON indrelid = r.oid AND indisclustered JOIN pg_class i ON i.oid = indexrelid
UNION ALL
SELECT concat('toast ', sql, ' ', option_name), 31, name,
       format('%s SET (toast.%I = %L)', alter, option_name, option_value),
       '', '', format('%s RESET (toast.%I)', alter, option_name)
FROM relations r JOIN pg_class toast ON toast.oid = r.reltoastrelid, pg_options_to_table(toast.reloptions)
UNION ALL
SELECT concat('firing rule ', sql, ' ', rulename), 30, name,
       format('%s %s RULE %I', alter,
              CASE ev_enabled WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE REPLICA' END, rulename),
       '', '', format('%s ENABLE RULE %I', alter, rulename)
FROM relations r JOIN pg_rewrite ON ev_class = r.oid WHERE ev_enabled <> 'O'
UNION ALL
SELECT concat('column ', sql, ' ', quoted, ' ', what), 31, name, concat(only_column, ' ', turned_on), '', '',
       concat(only_column, ' ', turned_off)
FROM columns c JOIN pg_type t ON t.oid = atttypid,
     format('ALTER TABLE ONLY %s ALTER COLUMN %s', sql, quoted) AS only_column,
     LATERAL (
         SELECT 'statistics', 'SET STATISTICS ' || attstattarget, 'SET STATISTICS -1' WHERE attstattarget >= 0
         UNION ALL
         SELECT 'storage', 'SET STORAGE ' || (names ->> attstorage::text), 'SET STORAGE ' || (names ->> typstorage::text)
         FROM jsonb_build_object('p', 'PLAIN', 'e', 'EXTERNAL', 'm', 'MAIN', 'x', 'EXTENDED') AS names
         WHERE attstorage <> typstorage
         UNION ALL
         SELECT option_name, format('SET (%I = %L)', option_name, option_value), format('RESET (%I)', option_name)
         FROM pg_options_to_table(attoptions) WHERE option_name <> {column_version}
     ) AS settings(what, turned_on, turned_off)
WHERE relkind IN ('r', 'p', 'm')
UNION ALL
-- Privileges as they differ from the defaults, where objects.sql does not give them.
SELECT concat_ws(' ', 'privilege', name, what, granted), 33, name,
       replace(CASE WHEN granted THEN granting ELSE revoking END, database, 'DATABASE '),
       CASE WHEN granted THEN granting ELSE revoking END, NULL, CASE WHEN granted THEN revoking ELSE granting END
FROM (
    SELECT name, '', target, acl, acldefault(CASE sort WHEN 'SEQUENCE' THEN 's' WHEN 'SCHEMA' THEN 'n'
                                                       WHEN 'ROUTINE' THEN 'f' ELSE 'r' END::"char", owner), owner
    FROM owned WHERE acl IS NOT NULL AND owner IS NOT NULL
    UNION ALL
    SELECT name, '', 'TYPE ' || sql, typacl, acldefault('T', typowner), NULL FROM types WHERE typacl IS NOT NULL
    UNION ALL
    SELECT 'database', '', format('DATABASE %I ', datname), datacl, acldefault('d', datdba), NULL
    FROM pg_database WHERE datname = current_database() AND datacl IS NOT NULL
    UNION ALL
    SELECT 'default privileges',
           concat('ALTER DEFAULT PRIVILEGES FOR ROLE ', defaclrole::regrole,
                  ' IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace, ' '),
           CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'
                              WHEN 'T' THEN 'TYPES' WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END,
           defaclacl,
           CASE defaclnamespace WHEN 0 THEN acldefault(replace(defaclobjtype::text, 'S', 's')::"char", defaclrole) END,
           NULL
    FROM pg_default_acl
) AS acls(name, prefix, target, acl, defaults, only_grantee),
LATERAL (
    (SELECT true, grantee, privilege_type, is_grantable FROM aclexplode(nullif(acl, '{{}}'))
     EXCEPT SELECT true, grantee, privilege_type, is_grantable FROM aclexplode(defaults))
    UNION ALL
    (SELECT false, grantee, privilege_type, false FROM aclexplode(defaults)
     EXCEPT SELECT false, grantee, privilege_type, false FROM aclexplode(nullif(acl, '{{}}')))
) AS differences(granted, grantee, privilege, is_grantable),
format('DATABASE %I ', current_database()) AS database,
concat(CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) AS whom,
concat(prefix, privilege, ' ', CASE WHEN name <> 'database' THEN target END, ' ', whom) AS what,
concat(prefix, 'GRANT ', privilege, ' ON ', rtrim(target), ' TO ', whom,
       CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END) AS granting,
concat(prefix, 'REVOKE ', privilege, ' ON ', rtrim(target), ' FROM ', whom) AS revoking
WHERE only_grantee IS NULL OR grantee = only_grantee
UNION ALL
-- A definition omits the database's name, which differs in each copy.
SELECT 'database ' || what, 32, 'database', concat(verb, ' DATABASE ', setting), statement, statement, NULL
FROM pg_database d, LATERAL (VALUES
    ('owner', 'ALTER', 'OWNER TO ' || datdba::regrole),
    ('limit', 'ALTER', 'CONNECTION LIMIT ' || datconnlimit),
    ('template', 'ALTER', 'IS_TEMPLATE ' || datistemplate),
    ('comment', 'COMMENT ON', 'IS ' || quote_nullable(shobj_description(d.oid, 'pg_database')))
) AS settings(what, verb, setting), format('%s DATABASE %I %s', verb, datname, setting) AS statement
WHERE datname = current_database()
UNION ALL
SELECT 'schema of extension ' || extname, 2, 'extension ' || quote_ident(extname),
       format('ALTER EXTENSION %I SET SCHEMA %s', extname, extnamespace::regnamespace), NULL, '', NULL
FROM pg_extension WHERE oid >= 16384 AND extrelocatable
UNION ALL
SELECT 'publish ' || pubname, 41, 'publication ' || quote_ident(pubname),
       format('ALTER PUBLICATION %I SET (publish = %L, publish_via_partition_root = %s)', pubname,
              concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                        CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END),
              pubviaroot::text),
       '', '', NULL
FROM pg_publication
UNION ALL
-- Through JSON, because the column list and the row filter came with PostgreSQL 15.
SELECT concat('published ', pubname, ' ', prrelid::regclass), 41, 'publication ' || quote_ident(pubname),
       concat('ALTER PUBLICATION ', quote_ident(pubname), ' ADD TABLE ONLY ', prrelid::regclass,
              (SELECT ' (' || string_agg(quote_ident(attname), ', ' ORDER BY attname) || ')' FROM pg_attribute
               WHERE attrelid = prrelid AND to_jsonb(r) -> 'prattrs' @> to_jsonb(attnum)),
              ' WHERE (' || {row_filter} || ')'),
       '', NULL, format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, prrelid::regclass)
FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
UNION ALL
SELECT 'firing event ' || evtname, 41, 'event trigger ' || quote_ident(evtname),
       format('ALTER EVENT TRIGGER %I %s', evtname,
              CASE evtenabled WHEN 'D' THEN 'DISABLE' WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE REPLICA' END),
       '', '', format('ALTER EVENT TRIGGER %I ENABLE', evtname)
FROM pg_event_trigger WHERE evtenabled <> 'O'
UNION ALL
-- Objects that can be dropped if a trial made them, and not rebuilt.
SELECT concat(type, ' ', identity), 40, concat(type, ' ', identity), concat(type, ' ', identity), NULL, NULL,
       format('DROP %s %s', replace(type, '-', ' '), identity)
FROM ({droppable_objects}) AS o(catalog, oid), pg_identify_object(catalog, o.oid, 0)
WHERE (catalog, o.oid) NOT IN (TABLE extended)

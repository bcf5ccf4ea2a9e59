-- The server's roles, with the columns of objects.sql. A key holds the oid, which tells a new role from a renamed one.
-- A dropped role is never made again: its password and what it had in other databases are unknown.
WITH roles AS (
    SELECT r.*, quote_ident(rolname) AS sql, 'role ' || rolname AS name, 'ALTER ROLE ' || quote_ident(rolname) AS alter
    FROM pg_roles r
),
pieces(key, rank, subject, definition, creating, dropping) AS (
    SELECT 'role ' || oid, 1, name, 'CREATE ROLE ' || sql, NULL, 'DROP ROLE ' || sql FROM roles
    UNION ALL
    SELECT concat(flag, ' ', oid), 2, name, concat(alter, ' ', turned_on), '', concat(alter, ' ', turned_off)
    FROM roles, LATERAL (VALUES
        ('superuser', rolsuper, 'SUPERUSER', 'NOSUPERUSER'),
        ('inherit', NOT rolinherit, 'NOINHERIT', 'INHERIT'),
        ('createrole', rolcreaterole, 'CREATEROLE', 'NOCREATEROLE'),
        ('createdb', rolcreatedb, 'CREATEDB', 'NOCREATEDB'),
        ('login', rolcanlogin, 'LOGIN', 'NOLOGIN'),
        ('replication', rolreplication, 'REPLICATION', 'NOREPLICATION'),
        ('bypassrls', rolbypassrls, 'BYPASSRLS', 'NOBYPASSRLS'),
        ('limit', rolconnlimit <> -1, 'CONNECTION LIMIT ' || rolconnlimit, 'CONNECTION LIMIT -1'),
        ('expiry', rolvaliduntil <> 'infinity', format('VALID UNTIL %L', rolvaliduntil), 'VALID UNTIL ''infinity''')
    ) AS flags(flag, is_on, turned_on, turned_off)
    WHERE is_on
    UNION ALL
    -- The secret keeps the definition, which enters the record, from helping to guess the password.
    SELECT 'password ' || oid, 3, name,
           format('%s PASSWORD <digest %s>', alter, left(md5({secret} || password), 8)),
           format('%s PASSWORD %L', alter, password), alter || ' PASSWORD NULL'
    FROM roles JOIN ({passwords}) AS passwords(oid, password) USING (oid) WHERE password IS NOT NULL
    UNION ALL
    SELECT concat('setting ', oid, ' ', setting_name), 4, name,
           format('%s SET %I = %s', alter, setting_name, {setting_value}), '', format('%s RESET %I', alter, setting_name)
    FROM roles, unnest(rolconfig) AS setting, split_part(setting, '=', 1) AS setting_name
    UNION ALL
    -- The settings for all roles. The subject is there even with none, so that RESET is not taken for a dropped role.
    SELECT 'role ALL', 1, 'role ALL', '-- the settings for all roles', NULL, NULL
    UNION ALL
    SELECT 'setting ALL ' || setting_name, 4, 'role ALL',
           format('ALTER ROLE ALL SET %I = %s', setting_name, {setting_value}), '',
           format('ALTER ROLE ALL RESET %I', setting_name)
    FROM pg_db_role_setting, unnest(setconfig) AS setting, split_part(setting, '=', 1) AS setting_name
    WHERE (setdatabase, setrole) = (0, 0)
    UNION ALL
    -- Through JSON, because the options other than ADMIN came with PostgreSQL 16.
    SELECT concat('member ', roleid, ' ', member, ' ', to_jsonb(m) -> 'oid' IS NOT NULL AND grantor <> 10), 5, name,
           concat('GRANT ', roleid::regrole, ' TO ', sql,
                  coalesce(format(' WITH ADMIN %s, INHERIT ', admin_option::text) || (to_jsonb(m) ->> 'inherit_option')
                               || ', SET ' || (to_jsonb(m) ->> 'set_option'),
                           CASE WHEN admin_option THEN ' WITH ADMIN OPTION' END)),
           '', concat('REVOKE ', roleid::regrole, ' FROM ', sql)
    FROM pg_auth_members m JOIN roles r ON r.oid = member
    UNION ALL
    SELECT 'comment ' || oid, 6, name, format('COMMENT ON ROLE %s IS %L', sql, description), '',
           format('COMMENT ON ROLE %s IS NULL', sql)
    FROM roles JOIN pg_shdescription ON (classoid, objoid) = ('pg_authid'::regclass, oid)
    UNION ALL
    -- A database is never dropped or made again.
    SELECT 'other database ' || datname, 7, 'other database ' || datname,
           format(E'CREATE DATABASE %I OWNER %s\n-- its options have the digest %s', datname, datdba::regrole,
                  left(md5({secret} || details), 8)),
           NULL, NULL
    FROM ({databases}) AS d WHERE datname <> {own_database}
    UNION ALL
    -- The other catalogs of the whole server can only be named.
    SELECT name, 7, name, format('-- rows of %s: %s', name, left(md5(string_agg(line, '' ORDER BY line)), 16)),
           NULL, NULL
    FROM ({other_rows}) AS others(name, line) GROUP BY name
)
SELECT key, rank, subject, definition, statement, statement, dropping
FROM pieces, LATERAL (SELECT CASE creating WHEN '' THEN definition ELSE creating END) AS s(statement)

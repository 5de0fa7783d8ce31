-- Adds one amount to an account, a teller, the branch and the history. The history's row names the connection.
\set account random(1, 100000)
\set teller random(1, 10)
\set amount random(-5000, 5000)
\set connection :first + :client_id
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + :amount WHERE aid = :account;
UPDATE pgbench_tellers SET tbalance = tbalance + :amount WHERE tid = :teller;
UPDATE pgbench_branches SET bbalance = bbalance + :amount;
INSERT INTO pgbench_history VALUES (:teller, 1, :account, :amount, now(), :connection);
COMMIT;

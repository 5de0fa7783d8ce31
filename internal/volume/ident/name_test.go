package ident

import "testing"

func TestParseMember(t *testing.T) {
	for name, first := range map[string]string{
		"db[2]": "db[0]", "db[10]-wal": "db[0]-wal", "a[1]b[2]": "a[1]b[0]",
		"db": "", "db[]": "", "db[x]": "", "db[02]": "", "db[-1]": "", "db[12345678901234567890]": "",
	} {
		if member, ok := ParseMember(name); ok != (first != "") || ok && (member.Sibling(0) != first || member.Sibling(member.Index) != name) {
			t.Errorf("%s: %+v, %v", name, member, ok)
		}
	}
}

package mountflags

import (
	"fmt"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	const label = `context="system_u:object_r:container_file_t:s0:c1,c2"`
	for _, c := range []struct{ flags, filesystem, options, refusal string }{
		{"nofail,_netdev, noatime,", "", "", ""},
		{"discard,commit=30", "ext4", "discard commit=30", ""},
		{"wsync," + label, "xfs", "wsync " + label, ""},
		{label, "", "", ""},
		{"wsync,commit=30", AnyFilesystem, "wsync commit=30", ""},
		{"wsync", "ext4", "", `"wsync" is not supported on an ext4`},
		{"discard", "", "", "on a directory"},
		{"commit=secret", "ext4", "", "a number of seconds"},
		{"password=secret", "xfs", "", `"password"`},
		{`context="a,loop=secret`, "ext4", "", "SELinux"},
	} {
		flags, err := Parse([]string{c.flags}, c.filesystem)
		refusal := fmt.Sprint(err)
		if strings.Join(flags.Options, " ") != c.options || (err == nil) != (c.refusal == "") || !strings.Contains(refusal, c.refusal) || strings.Contains(refusal, "secret") {
			t.Errorf("%s on %q: %q, %v", c.flags, c.filesystem, flags.Options, err)
		}
	}
}

func TestMissing(t *testing.T) {
	for _, c := range []struct{ wanted, shown, missing string }{
		{"discard commit=30", "rw,discard,commit=5", "commit"},
		{"nodiscard async", "rw,discard", "nodiscard"},
		{"barrier=1 commit=0", "barrier,commit=5", ""},
		{"logbsize=65536 allocsize=1m", "logbsize=64k,allocsize=1024k", ""},
		{"context=a", "rw", ""},
		{"context=a", "rw,seclabel", "context"},
		{`context="a,b"`, `rw,context="a,b"`, ""},
	} {
		if got := strings.Join(Missing(strings.Fields(c.wanted), c.shown), " "); got != c.missing {
			t.Errorf("%s against %s: %q", c.wanted, c.shown, got)
		}
	}
}

package discovery

import (
	"bytes"
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
)

var peersFiles = map[string]struct {
	text, addresses string
	badLines        []string
}{
	"empty":              {text: ""},
	"blanks and notes":   {text: "\n# rack 1\n  b:1  # spare\n\n\ta:1", addresses: "a:1 b:1"},
	"CRLF and a BOM":     {text: "\uFEFFa:1\r\nb:1\r\n", addresses: "a:1 b:1"},
	"UTF-16":             {text: "\xff\xfea\x00:\x001\x00\r\x00\n\x00", addresses: "a:1"},
	"several on a line":  {text: "a:1, b:1 c:1,", addresses: "a:1 b:1 c:1"},
	"duplicates":         {text: "A.example:1\na.example:01\n10.0.0.1:1\n[::ffff:10.0.0.1]:1", addresses: "10.0.0.1:1 a.example:1"},
	"IPv6":               {text: "[FD00:0::1]:1\n[fe80::1%eth0]:1", addresses: "[fd00::1]:1 [fe80::1%eth0]:1"},
	"IPv6 by a template": {text: "fd00::1:9000", addresses: "[fd00::1]:9000"},
	"bad lines": {
		text:      "a:1\nb\n:1\nc:0\nc:65536\nhttp://c:1\n10.0.0.256:1\n::1\n\x1b[2J:1\nd:1",
		addresses: "a:1 d:1",
		badLines:  []string{`line 2: "b"`, "line 3", "line 4", "line 5", "line 6", "line 7", "line 8", `line 9: "\x1b[2J:1"`},
	},
}

func TestAPeersFileYieldsItsGoodAddressesAndNamesItsBadLines(t *testing.T) {
	for name, test := range peersFiles {
		addresses, bad := parseFile([]byte(test.text))
		if got := strings.Join(addresses, " "); got != test.addresses {
			t.Errorf("%s: got %q, want %q", name, got, test.addresses)
		}
		if !slices.EqualFunc(bad, test.badLines, func(err error, want string) bool { return strings.HasPrefix(err.Error(), want) }) {
			t.Errorf("%s: got the errors %v, want %q", name, bad, test.badLines)
		}
	}
}

func FuzzPeersFile(f *testing.F) {
	for _, test := range peersFiles {
		f.Add([]byte(test.text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		addresses, _ := parseFile(text)
		for _, address := range addresses {
			if host, _, err := net.SplitHostPort(address); err != nil || host == "" {
				t.Fatalf("%q cannot be dialled: %v", address, err)
			}
		}
		if again, bad := parseFile([]byte(strings.Join(addresses, "\n"))); len(bad) > 0 || !slices.Equal(again, addresses) {
			t.Fatalf("%q reads back as %q, with %v", addresses, again, bad)
		}
	})
}

func TestAMistypedSettingIsRefused(t *testing.T) {
	for _, spec := range []string{",", "a", "a:1,b", "file:", "dns:", "dns:name", "/etc/peers", "consul:a:1"} {
		if _, err := Parse(spec, hclog.NewNullLogger()); err == nil {
			t.Errorf("%q was accepted", spec)
		}
	}
}

func expect(t *testing.T, got Result, addresses string, failed, blind bool) {
	t.Helper()
	if strings.Join(got.Addresses, " ") != addresses || (got.Err != nil) != failed || got.Blind != blind {
		t.Fatalf("got %+v, want %q, failed=%v, blind=%v", got, addresses, failed, blind)
	}
}

func TestAFileIsFollowedFromBeforeItExists(t *testing.T) {
	path := filepath.Join(t.TempDir(), "peers")
	var log bytes.Buffer
	source, err := Parse("file:"+path, hclog.New(&hclog.LoggerOptions{Output: &log}))
	if err != nil {
		t.Fatal(err)
	}
	expect(t, source.Current(t.Context()), "", true, false)
	for _, step := range [][2]string{{"", ""}, {"a:1\noops", "a:1"}, {"a:1\noops", "a:1"}, {"", ""}, {"b:1", "b:1"}} {
		if err := os.WriteFile(path, []byte(step[0]), 0o600); err != nil {
			t.Fatal(err)
		}
		expect(t, source.Known(t.Context()), step[1], false, false)
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	expect(t, source.Current(t.Context()), "b:1", true, false)
	if strings.Count(log.String(), "line 2") != 1 {
		t.Fatalf("the bad line should be logged once:\n%s", &log)
	}
}

func TestAnUnreadableFileIsNotTakenForAnEmptyOne(t *testing.T) {
	source, err := Parse("file:"+t.TempDir(), hclog.NewNullLogger())
	if err != nil {
		t.Fatal(err)
	}
	expect(t, source.Current(t.Context()), "", true, true)
}

func TestDNSIsFollowedThroughItsFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, err := Parse("dns:peers.example:7", hclog.NewNullLogger())
		if err != nil {
			t.Fatal(err)
		}
		answer := func(err error, hosts ...string) {
			time.Sleep(2 * answerLife)
			source.(*dns).resolve = func(ctx context.Context, _ string) ([]string, error) {
				if err == nil && hosts == nil {
					<-ctx.Done()
					return nil, ctx.Err()
				}
				return hosts, err
			}
		}
		answer(nil)
		expect(t, source.Current(t.Context()), "", true, true)
		answer(&net.DNSError{IsNotFound: true})
		expect(t, source.Current(t.Context()), "", true, false)
		answer(nil, "fd00::1", "10.0.0.1", "10.0.0.1")
		expect(t, source.Current(t.Context()), "10.0.0.1:7 [fd00::1]:7", false, false)

		answer(nil)
		began := time.Now()
		expect(t, source.Known(t.Context()), "10.0.0.1:7 [fd00::1]:7", false, false)
		if waited := time.Since(began); waited > 0 {
			t.Fatalf("waited %s for a server that hangs", waited)
		}
		expect(t, source.Current(t.Context()), "10.0.0.1:7 [fd00::1]:7", true, false)
	})
}

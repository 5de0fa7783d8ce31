package secret

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func ring(t *testing.T, text string) *Ring {
	t.Helper()
	path := filepath.Join(t.TempDir(), "secret")
	write(t, path, text)
	r, err := Load(path, hclog.NewNullLogger())
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// handshake returns the server's view of a connection, and each side's error.
func handshake(t *testing.T, client, server *tls.Config) (state tls.ConnectionState, clientErr, serverErr error) {
	t.Helper()
	listener, err := net.Listen("unix", "@"+Generate())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	done := make(chan error)
	go func() {
		conn, err := tls.Dial("unix", listener.Addr().String(), client)
		if err == nil {
			_, err = conn.Read(make([]byte, 1))
			_ = conn.Close()
		}
		done <- err
	}()
	raw, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	conn := tls.Server(raw, server)
	_, serverErr = conn.Write([]byte{0})
	_ = raw.Close()
	return conn.ConnectionState(), <-done, serverErr
}

func TestInstancesTalkIfTheyShareAnySecret(t *testing.T) {
	a, b, c := Generate(), Generate(), Generate()
	for name, test := range map[string]struct {
		client, server string
		talk           bool
	}{
		"the same":             {a + "\n", a + "\n", true},
		"no final newline":     {a, a + "\n", true},
		"CRLF and a BOM":       {"\uFEFF" + a + "\r\n", a + "\n", true},
		"comments and spaces":  {"# ours\n\n  " + a + " \t\n", a, true},
		"new one on client":    {b + "\n" + a, a, true},
		"new one on server":    {a, b + "\n" + a, true},
		"only second in both":  {b + "\n" + a, c + "\n" + a, true},
		"in opposite order":    {a + "\n" + b, b + "\n" + a, true},
		"none in common":       {a + "\n" + b, c, false},
		"a comment is no key":  {"#" + c + "\n" + a, "#" + c + "\n" + b, false},
		"a prefix is no match": {a, a + "x", false},
	} {
		t.Run(name, func(t *testing.T) {
			state, clientErr, serverErr := handshake(t, ring(t, test.client).ClientConfig(), ring(t, test.server).ServerConfig())
			if (clientErr == nil) != test.talk || (serverErr == nil) != test.talk {
				t.Fatalf("client: %v, server: %v, want talk=%v", clientErr, serverErr, test.talk)
			}
			if test.talk && state.Version != tls.VersionTLS13 {
				t.Fatalf("version %x", state.Version)
			}
		})
	}
}

func TestKnowingAKeysNameIsNotEnough(t *testing.T) {
	ours, theirs := ring(t, Generate()), ring(t, Generate())
	for name, change := range map[string]func(*tls.Config){
		"no certificate": func(c *tls.Config) { c.Certificates = nil },
		"another key": func(c *tls.Config) {
			c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &theirs.keys[0].cert, nil }
		},
		"our certificate without its key": func(c *tls.Config) { c.Certificates[0].PrivateKey = theirs.keys[0].cert.PrivateKey },
		"TLS 1.2":                         func(c *tls.Config) { c.MinVersion, c.MaxVersion = tls.VersionTLS12, tls.VersionTLS12 },
	} {
		client := ours.ClientConfig()
		change(client)
		if _, _, err := handshake(t, client, ours.ServerConfig()); err == nil {
			t.Errorf("a caller with %s was let in", name)
		}
	}
	impostor := &tls.Config{Certificates: []tls.Certificate{theirs.keys[0].cert}}
	var unverified *tls.CertificateVerificationError
	if _, err, _ := handshake(t, ours.ClientConfig(), impostor); !errors.As(err, &unverified) {
		t.Errorf("a server with another key gave %v", err)
	}
}

func TestAWithdrawnSecretLosesItsConnectionsAndABadFileChangesNothing(t *testing.T) {
	old := Generate()
	client, server := ring(t, old), ring(t, old)
	config := server.ServerConfig()
	state, _, err := handshake(t, client.ClientConfig(), config)
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		text    string
		trusted bool
	}{{"", true}, {"half", true}, {Generate() + "\n" + old, true}, {Generate(), false}} {
		write(t, server.path, step.text)
		server.read = time.Time{}
		trusted := server.Trusts(state)
		if _, _, err := handshake(t, client.ClientConfig(), config); trusted != step.trusted || (err == nil) != step.trusted {
			t.Errorf("with the file %q: trusted is %v, and a handshake gives %v", step.text, trusted, err)
		}
	}
}

func TestABadFileIsRefusedWithoutShowingIt(t *testing.T) {
	for text, want := range map[string]string{
		"":                       "no secret",
		"# only this\n":          "no secret",
		"hunter2\n":              "line 1 is too short",
		Generate() + "\nhunter2": "line 2 is too short",
	} {
		path := filepath.Join(t.TempDir(), "secret")
		write(t, path, text)
		_, err := Load(path, hclog.NewNullLogger())
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives %v, want %q", text, err, want)
		}
	}
}

// Releases meet during an upgrade, so a secret must give the same key for ever.
func TestKeysDoNotChangeBetweenReleases(t *testing.T) {
	k, err := derive(strings.Repeat("0", minLength))
	if want := "hostpath-csi/704d43bba20600eb"; err != nil || k.name != want {
		t.Fatalf("got %q, %v, want %q", k.name, err, want)
	}
}

func TestTextNeverBecomesASecret(t *testing.T) {
	secret := Generate()
	for _, line := range []string{
		"// The peer secret of this cluster. Do not share it.",
		"The peer secret of this cluster, made on Monday",
		"; generated by the configuration management",
		secret + " # the new one",
		"secret = " + secret,
		"secret:\t" + secret,
		"-----BEGIN OPENSSH PRIVATE KEY-----",
		strings.Repeat("-", 40), strings.Repeat("=-", 20), strings.Repeat("/", 40),
		"//do-not-share-this-secret-with-anyone",
		"--do-not-share-this-secret-with-anyone",
		"<!--the_peer_secret_of_this_cluster-->",
		"https://wiki.example.com/storage/peer-secret",
		"これはクラスタの秘密です。共有しないでください。",
	} {
		if _, err := parse([]byte(secret + "\n" + line + "\n")); err == nil || !strings.Contains(err.Error(), "line 2") || strings.Contains(err.Error(), secret) {
			t.Errorf("%q gives %v", line, err)
		}
	}
}

func TestSecretsOfEveryUsualFormAreTaken(t *testing.T) {
	for _, line := range []string{
		"--" + Generate()[2:10] + "aBCD" + Generate(), // base64 may begin like a comment
		"//" + strings.Repeat("aB3+", 10) + "==",
		strings.Repeat("0f", 16),
		"5f0c3d1e-8a7b-4c2d-9e6f-0123456789ab",
		`k$9!vQ#z&Lp^2@wX(7)mN_4+tR;8:cY?`,
		"  " + Generate() + " \r",
	} {
		if keys, err := parse([]byte("# A comment, in words.\n" + line)); err != nil || len(keys) != 1 {
			t.Errorf("%q gives %d keys and %v", line, len(keys), err)
		}
	}
}

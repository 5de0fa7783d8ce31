// Package secret turns a file of shared secrets into mutual TLS 1.3. Two instances can talk if their
// files have any secret in common, so a rotation is: add the new one everywhere, then remove the old.
package secret

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/hostpath-csi/hostpath-csi/internal/support/textfile"
)

const (
	// minLength keeps out passwords: a recorded handshake lets guesses be tried offline.
	minLength = 32
	// reloadEvery bounds how long calls on an open connection go by the file's old content.
	reloadEvery = time.Second
)

// Generate returns a new secret of 256 random bits.
func Generate() string {
	var bits [32]byte
	_, _ = rand.Read(bits[:]) // documented never to fail
	return base64.RawURLEncoding.EncodeToString(bits[:])
}

// Ring holds the keys of a secret file, and follows the file as it changes.
type Ring struct {
	path string
	log  hclog.Logger

	mu       sync.Mutex
	keys     []key
	text     []byte
	read     time.Time
	reported string
}

// Load reads a secret file: one secret a line, with blank lines and # comments ignored.
func Load(path string, log hclog.Logger) (*Ring, error) {
	r := &Ring{path: path, log: log}
	if _, err := r.reload(); err != nil {
		return nil, err
	}
	return r, nil
}

// current returns the keys as of at most maxAge ago. A file that has turned bad changes nothing, since
// it may be half written.
func (r *Ring) current(maxAge time.Duration) []key {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.read) < maxAge {
		return r.keys
	}
	changed, err := r.reload()
	switch {
	case err == nil:
		r.reported = ""
		if changed {
			r.log.Info("peer secrets changed", "file", r.path, "secrets", len(r.keys))
		}
	case err.Error() != r.reported:
		r.reported = err.Error()
		r.log.Error("keeping the previous peer secrets", "error", err)
	}
	return r.keys
}

func (r *Ring) reload() (changed bool, err error) {
	r.read = time.Now()
	text, err := os.ReadFile(r.path)
	if err != nil {
		return false, fmt.Errorf("read the peer secret file: %w", err)
	}
	if r.keys != nil && bytes.Equal(text, r.text) {
		return false, nil
	}
	keys, err := parse(text)
	if err != nil {
		return false, fmt.Errorf("peer secret file %s: %w: make one with `hostpath-csi secret`", r.path, err)
	}
	r.keys, r.text = keys, text
	return true, nil
}

func parse(raw []byte) ([]key, error) {
	text, err := textfile.Decode(raw)
	if err != nil {
		return nil, err
	}
	var keys []key
	for i, line := range strings.Split(string(text), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		if looksLikeText(line) {
			return nil, fmt.Errorf("line %d looks like text, and a secret is one random word of ASCII on a line of its own (begin a comment with #)", i+1)
		}
		if len(line) < minLength {
			return nil, fmt.Errorf("the secret on line %d is too short, with %d of at least %d characters", i+1, len(line), minLength)
		}
		k, err := derive(line)
		if err != nil {
			return nil, err
		}
		keys = append(keys, k)
	}
	if len(keys) == 0 {
		return nil, errors.New("it holds no secret")
	}
	return keys, nil
}

var (
	commentMark = regexp.MustCompile(`^(//|/\*|\*\*\*|--|;|<!--|===|'''|""")`)
	// A random secret in base64 may begin like a comment by chance.
	base64Word = regexp.MustCompile(`^([A-Za-z0-9+/]+|[A-Za-z0-9_-]+)=*$`)
	hasCases   = regexp.MustCompile(`[a-z].*[A-Z].*[A-Z].*[A-Z]|[A-Z].*[A-Z].*[A-Z].*[a-z]`)
	hasWord    = regexp.MustCompile(`[A-Za-z0-9]`)
)

// looksLikeText reports a line that people would write around a secret: a sentence, a comment in another syntax,
// a ruler or a link. Files that were made from one template have such lines in common, and strangers can guess them.
func looksLikeText(line string) bool {
	if strings.ContainsFunc(line, func(r rune) bool { return r <= ' ' || r > '~' }) || strings.Contains(line, "://") || !hasWord.MatchString(line) {
		return true
	}
	return commentMark.MatchString(line) && (!base64Word.MatchString(line) || !hasCases.MatchString(line))
}

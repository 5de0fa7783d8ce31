package executable

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// mostQuoted bounds a plugin's text in an error, which has to fit in a gRPC trailer.
const mostQuoted = 1000

type output struct {
	Version string `json:"version"`
	Path    string `json:"path"`
	Bytes   int64  `json:"bytes"`
	Error   string `json:"error"`
}

func decode(out []byte) (o output, err error) {
	if err := json.Unmarshal(out, &o); err != nil {
		return o, fmt.Errorf("it printed %q (%w): standard output must be one JSON object, and messages go to standard error", out[:min(len(out), 200)], err)
	}
	if o.Error != "" {
		return o, errors.New(plainText(o.Error))
	}
	return o, nil
}

var versionPattern = regexp.MustCompile(`^v?[0-9][0-9A-Za-z.+~-]{0,63}$`)

func parseVersion(out []byte) (string, error) {
	o, err := decode(out)
	if err == nil && !versionPattern.MatchString(o.Version) {
		return "", fmt.Errorf(`its version is %q: print one such as {"version":"1.2.3"}`, plainText(o.Version))
	}
	return o.Version, err
}

func parseAnswer(out []byte) (volume.Answer, error) {
	o, err := decode(out)
	switch {
	case err != nil:
		return volume.Answer{}, err
	case o.Path == "" || len(o.Path) > 4096:
		return volume.Answer{}, errors.New(`it printed no usable path: print {"path":"/absolute/path","bytes":123}`)
	case o.Bytes < 0:
		return volume.Answer{}, fmt.Errorf("it printed a size of %d bytes: print the real size, or 0 if there is no limit", o.Bytes)
	}
	return volume.Answer{Path: o.Path, Bytes: o.Bytes}, nil
}

// complaint returns what a failed plugin had to say: its {"error":...}, else the end of its stderr.
func complaint(stdout, stderr []byte) string {
	stdout = bytes.TrimSpace(stdout)
	for _, text := range [][]byte{stdout, stdout[bytes.LastIndexByte(stdout, '\n')+1:]} {
		var o output
		if json.Unmarshal(text, &o) == nil && o.Error != "" {
			return plainText(o.Error)
		}
	}
	if len(bytes.TrimSpace(stderr)) == 0 {
		stderr = stdout
	}
	return plainText(string(stderr))
}

// plainText returns the end of a plugin's text as one printable line.
func plainText(text string) string {
	text = strings.ToValidUTF8(text[max(len(text)-mostQuoted, 0):], "")
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == ' ' }), " ")
}

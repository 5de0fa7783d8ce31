package executable

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func FuzzWhateverAPluginPrintsIsRefusedOrSound(f *testing.F) {
	for _, seed := range []string{
		"", "null", "[]", `{"path":"/a","bytes":1}`, `{"path":"/a","bytes":-1}`, `{"path":"/a","bytes":1e99}`, `{"path":"/a"}{}`,
		`{"version":"1.2.3"}`, `{"version":"\u001b[2J"}`, "noise\n{\"error\":\"a\\nb\"}", "\xff\x00",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, out []byte) {
		if answer, err := parseAnswer(out); err == nil && (answer.Path == "" || answer.Bytes < 0) {
			t.Errorf("accepted %+v", answer)
		}
		version, _ := parseVersion(out)
		for _, text := range []string{version, complaint(out, nil), complaint(nil, out)} {
			if len(text) > mostQuoted || !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
				t.Errorf("would show %q", text)
			}
		}
	})
}

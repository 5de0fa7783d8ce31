package display

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"time"
)

const hostile = "a\x1b[2J\u009b1m\u202e\x7f\r\t\n\U000e0001é"

func TestSizesAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]Size{
		"10G": 10e9, "10Gi": 10 << 30, "10 GiB": 10 << 30, "1.5gb": 15e8, "512B": 512, "1048576": 1 << 20, " 2mi ": 2 << 20, "1T": 1e12,
	} {
		var got Size
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("%q gave %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "0", "-1G", "1,5G", "G", "10 GiBs", "8EiB", "1e3", "0.1", "512"} {
		var got Size
		if got.Set(text) == nil {
			t.Errorf("%q was taken as %d", text, got)
		}
	}
}

func TestControlCharactersAreShownAsEscapes(t *testing.T) {
	if got, want := Line(hostile+"\xff"), `a\x1b[2J\u009b1m\u202e\x7f\r\t\n\U000e0001é\xff`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got, want := Text("one\x1b\ntwo\n"), "one\\x1b\n  two"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestJSONIsHarmlessAndExact(t *testing.T) {
	var out bytes.Buffer
	if err := JSON(&out, hostile); err != nil {
		t.Fatal(err)
	}
	if text := strings.TrimSpace(out.String()); Line(text) != text {
		t.Errorf("%q holds control characters", text)
	}
	var back string
	if err := json.Unmarshal(out.Bytes(), &back); err != nil || back != hostile {
		t.Errorf("read back %q, %v", back, err)
	}
}

func TestTablesStayAlignedWhateverTheCellsHold(t *testing.T) {
	var out bytes.Buffer
	if err := Table(&out, [][]string{{"NAME", "SIZE"}, {"a\tb\nc", ""}}); err != nil {
		t.Fatal(err)
	}
	if want := "NAME     SIZE\n" + `a\tb\nc  -` + "\n"; out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}

func TestProgressTellsAmountRateAndTime(t *testing.T) {
	if got, want := progressText(20<<20, 80<<20, 2*time.Second), "20 MiB of 80 MiB (25%), 10 MiB/s, 2s"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

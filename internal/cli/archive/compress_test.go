package archive

import (
	"bytes"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestEachCodecReadsWhatItWrites(t *testing.T) {
	want := strings.Repeat("some data ", 1000)
	for _, c := range codecs {
		for _, padding := range []int{0, 512} {
			var packed bytes.Buffer
			w, err := c.writer(&packed)
			if err != nil {
				t.Fatal(err)
			}
			if _, err := io.WriteString(w, want); err != nil || w.Close() != nil {
				t.Fatalf("%s cannot write: %v", c.name, err)
			}
			packed.Write(make([]byte, padding))
			r, err := decompress(iotest.OneByteReader(&packed))
			if err != nil {
				t.Fatal(err)
			}
			if got, err := io.ReadAll(r); err != nil || string(got) != want {
				t.Errorf("%s with %d bytes of padding gave %d bytes and %v", c.name, padding, len(got), err)
			}
		}
	}
}

func TestOtherFormatsAreRefusedByName(t *testing.T) {
	for head, name := range map[string]string{
		"PK\x03\x04rest": "zip", "7z\xbc\xaf\x27\x1c": "7z", "Rar!\x1a\x07\x01\x00": "rar", "\x04\x22\x4d\x18": "lz4", "LZIP\x01\x0c": "lz",
	} {
		if _, err := decompress(strings.NewReader(head)); err == nil || !strings.Contains(err.Error(), "a "+name+" file") {
			t.Errorf("a %s file gave %v", name, err)
		}
	}
}

func TestAnUnknownFormatIsPassedOnWhole(t *testing.T) {
	for _, want := range []string{"", "P", "notes/a.txt"} {
		r, err := decompress(strings.NewReader(want))
		if err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(r); err != nil || string(got) != want {
			t.Errorf("%q gave %q and %v", want, got, err)
		}
	}
}

package builtin

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func FuzzAModeIsRefusedOrReadAsOctal(f *testing.F) {
	for _, seed := range []string{"0750", "777", "2770", "", "8", "0x1ff", "-1", "17777", " 700"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		root, err := RootOf("mkdir", volume.Request{Parameters: map[string]string{"mode": text}})
		if err != nil {
			if !errors.Is(err, volume.ErrInvalid) {
				t.Errorf("%q gave %v, which is not ErrInvalid", text, err)
			}
		} else if got := fmt.Sprintf("%o", *root.Mode); len(got) > 4 || strings.TrimLeft(got, "0") != strings.TrimLeft(text, "0") {
			t.Errorf("%q was read as %s", text, got)
		}
	})
}

"""What every package needs: errors, seeds, files, progress, and the types that cross packages. No torch."""

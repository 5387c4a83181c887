import static org.junit.Assert.assertEquals;

import java.io.InputStream;
import org.junit.Test;

public class TokensTest {
    @Test
    public void encodesAsBefore() {
        assertEquals("Basic YTo/Pz4+Pw==", Tokens.basic("a", "??>>?"));
    }

    @Test
    public void isBuiltForJava17() throws Exception {
        try (InputStream compiled = Tokens.class.getResourceAsStream("Tokens.class")) {
            assertEquals(61, compiled.readAllBytes()[7]); // the class file's major version
        }
    }
}
